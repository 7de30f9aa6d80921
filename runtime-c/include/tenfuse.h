/* The C interface of libtenfuse_rt.a, which runs what `tenfuse compile --emit object` writes.
 *
 * Link with: cc main.c model.o libtenfuse_rt.a -lpthread -ldl -lm
 *
 * A function that can fail returns a status, and leaves a message for tenfuse_last_error. A
 * pointer may be null only where that is said. Strings are UTF-8.
 */

#ifndef TENFUSE_H
#define TENFUSE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add statuses: treat any but TENFUSE_OK as a failure. */
typedef int32_t tenfuse_status;
enum {
    TENFUSE_OK = 0,
    /* A null or misaligned pointer, a wrong struct_size, or an index or option out of range. */
    TENFUSE_ERROR_ARGUMENT = 1,
    /* A name, type, shape or value does not fit the model, or an input is missing. */
    TENFUSE_ERROR_INPUT = 2,
    /* Memory ran out, or a call would pass its limit. */
    TENFUSE_ERROR_MEMORY = 3,
    /* The processor lacks a feature that the object was compiled to use. */
    TENFUSE_ERROR_CPU = 4,
    /* The object and the library come from different versions of tenfuse. */
    TENFUSE_ERROR_VERSION = 5,
    /* The object is damaged, or is not one of tenfuse. */
    TENFUSE_ERROR_OBJECT = 6,
    /* The system refused something, such as a thread. */
    TENFUSE_ERROR_SYSTEM = 7,
    /* A fault in tenfuse itself. */
    TENFUSE_ERROR_INTERNAL = 8
};

/* The type of a tensor's elements. A bool is one byte, and any value but 0 is true. */
typedef int32_t tenfuse_dtype;
enum {
    TENFUSE_BOOL = 1,
    TENFUSE_I8 = 2,
    TENFUSE_I16 = 3,
    TENFUSE_I32 = 4,
    TENFUSE_I64 = 5,
    TENFUSE_U8 = 6,
    TENFUSE_U16 = 7,
    TENFUSE_U32 = 8,
    TENFUSE_U64 = 9,
    TENFUSE_F16 = 10,
    TENFUSE_BF16 = 11,
    TENFUSE_F32 = 12,
    TENFUSE_F64 = 13
};

/* What an object file exports. Its own header declares it. */
typedef struct tenfuse_object tenfuse_object;
/* Choices for tenfuse_model_create. */
typedef struct tenfuse_options tenfuse_options;
/* A model that is ready to run. Any number of threads may use it at once. */
typedef struct tenfuse_model tenfuse_model;
/* The inputs and outputs of one run at a time. One thread may use it at a time. */
typedef struct tenfuse_call tenfuse_call;

/* A view of a dense row-major array. Start from TENFUSE_TENSOR_INIT. */
typedef struct tenfuse_tensor {
    /* sizeof(tenfuse_tensor), so that later versions can add fields. */
    size_t struct_size;
    tenfuse_dtype dtype;
    size_t rank;
    /* The size of each axis. It may be null if the rank is 0. */
    const int64_t *shape;
    /* Aligned to the size of an element. It may be null if there are no elements. */
    const void *data;
    /* The length of the data, which must be exactly what the type and shape need. */
    size_t bytes;
} tenfuse_tensor;
#define TENFUSE_TENSOR_INIT {sizeof(tenfuse_tensor), 0, 0, NULL, NULL, 0}

/* An input or output. Start from TENFUSE_PORT_INIT. Its pointers last as long as the model. */
typedef struct tenfuse_port {
    /* sizeof(tenfuse_port), so that later versions can add fields. */
    size_t struct_size;
    const char *name;
    tenfuse_dtype dtype;
    /* 1 for an input that has a default, and otherwise 0. */
    int32_t optional;
    size_t rank;
    /* The size of each axis, or -1 where it is symbolic. */
    const int64_t *shape;
    /* The size of each axis as text, such as "384", "batch" or "2*n + 1". */
    const char *const *sizes;
} tenfuse_port;
#define TENFUSE_PORT_INIT {sizeof(tenfuse_port), NULL, 0, 0, 0, NULL, NULL}

/* The version of the library, which must be that of the compiler that wrote the objects. */
const char *tenfuse_version(void);

/* The message of this thread's latest failure, or "". It lasts until the thread's next one. */
const char *tenfuse_last_error(void);

/* Makes the default options. Like each create function, it stores null if it fails. */
tenfuse_status tenfuse_options_create(tenfuse_options **options);
/* The threads that a run uses, counting the caller's. The default, 0, is OMP_NUM_THREADS if that is
 * set, and otherwise every usable core. */
tenfuse_status tenfuse_options_set_threads(tenfuse_options *options, size_t threads);
/* The most bytes that one run's intermediate values and outputs may take. By default, any. */
tenfuse_status tenfuse_options_set_memory_limit(tenfuse_options *options, size_t bytes);
/* How deeply functions, branches and loop bodies may nest. The default is 1000. */
tenfuse_status tenfuse_options_set_depth_limit(tenfuse_options *options, size_t depth);
/* Unless `shared` is 0, all weights are read where they lie in the program's file, so that models
 * and processes share them. By default those of contractions move to huge pages, for speed. */
tenfuse_status tenfuse_options_set_shared_weights(tenfuse_options *options, int32_t shared);
/* Like each free function, it accepts null. */
void tenfuse_options_free(tenfuse_options *options);

/* Checks the object's version and CPU features, and starts its threads. `options` may be null, and
 * may be freed afterwards. A shared library that holds the object must stay loaded meanwhile. */
tenfuse_status tenfuse_model_create(const tenfuse_object *object, const tenfuse_options *options,
                                    tenfuse_model **model);
tenfuse_status tenfuse_model_input_count(const tenfuse_model *model, size_t *count);
tenfuse_status tenfuse_model_output_count(const tenfuse_model *model, size_t *count);
tenfuse_status tenfuse_model_input(const tenfuse_model *model, size_t index, tenfuse_port *port);
tenfuse_status tenfuse_model_output(const tenfuse_model *model, size_t index, tenfuse_port *port);
/* Calls that were made from the model stay usable, and the last to be freed frees its memory. */
void tenfuse_model_free(tenfuse_model *model);

/* Makes a call. Give each thread its own, and reuse it. */
tenfuse_status tenfuse_call_create(const tenfuse_model *model, tenfuse_call **call);
/* Sets an input for the next run. The data is not copied, and must not change until that returns.
 * It may be an output of the previous run. */
tenfuse_status tenfuse_call_set_input(tenfuse_call *call, const char *name,
                                      const tenfuse_tensor *tensor);
/* Runs the model. Whether or not it succeeds, it forgets the inputs and the previous outputs. */
tenfuse_status tenfuse_call_run(tenfuse_call *call);
/* Views an output. Its pointers last until the call's next run returns, or the call is freed. */
tenfuse_status tenfuse_call_output(const tenfuse_call *call, const char *name,
                                   tenfuse_tensor *tensor);
/* Makes an output of each run an input of the next, with no copy. The first run takes the input as
 * usual. Later ones leave it out, or set it to start it afresh. An output that is its input with more
 * joined on, as a key/value cache is, grows in place. A run that fails leaves the values as they were.
 * Name every pair before the first run, or after a reset. */
tenfuse_status tenfuse_call_carry(tenfuse_call *call, const char *output, const char *input);
/* Views a copy of what the next run would take for a carried input. It lasts as an output does. */
tenfuse_status tenfuse_call_carried(tenfuse_call *call, const char *input, tenfuse_tensor *tensor);
/* Forgets the carried values, and keeps the pairs. */
tenfuse_status tenfuse_call_reset(tenfuse_call *call);
void tenfuse_call_free(tenfuse_call *call);

#ifdef __cplusplus
}
#endif

#endif
