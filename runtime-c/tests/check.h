/* Assertions for the C tests, which `cargo xtask c` builds and runs. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tenfuse.h"

#define CHECK(condition)                                                              \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__,        \
                    #condition, tenfuse_last_error());                                \
            exit(1);                                                                  \
        }                                                                             \
    } while (0)

#define OK(call) CHECK((call) == TENFUSE_OK)

/* The call must fail with this status, and a message that contains the words. */
#define FAILS(call, status, words) \
    CHECK((call) == TENFUSE_ERROR_##status && strstr(tenfuse_last_error(), words))
