/* Trains examples/regression.tfir from C. docs/deploy.md says how to build it. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "step.h"

enum { ROWS = 16 };

static void check(tenfuse_status status) {
    if (status != TENFUSE_OK) {
        fprintf(stderr, "error %d: %s\n", (int)status, tenfuse_last_error());
        exit(1);
    }
}

/* The parameters and the optimiser's state go from each step to the next. */
static void carry_state(const tenfuse_model *model, tenfuse_call *call) {
    static const char prefix[] = "tenfuse.next.";
    size_t outputs;
    check(tenfuse_model_output_count(model, &outputs));
    for (size_t index = 0; index < outputs; index++) {
        tenfuse_port port = TENFUSE_PORT_INIT;
        check(tenfuse_model_output(model, index, &port));
        if (!strncmp(port.name, prefix, strlen(prefix))) {
            check(tenfuse_call_carry(call, port.name, port.name + strlen(prefix)));
        }
    }
}

/* Takes a step on new points of the plane 2a - 3b + 1, and gives the loss. */
static float step(tenfuse_call *call) {
    float x[ROWS][2], target[ROWS];
    for (int row = 0; row < ROWS; row++) {
        x[row][0] = (float)(rand() % 201 - 100) / 100;
        x[row][1] = (float)(rand() % 201 - 100) / 100;
        target[row] = 2 * x[row][0] - 3 * x[row][1] + 1;
    }
    const int64_t points[] = {ROWS, 2}, column[] = {ROWS, 1};
    const tenfuse_tensor given = {sizeof given, TENFUSE_F32, 2, points, x, sizeof x};
    const tenfuse_tensor wanted = {sizeof wanted, TENFUSE_F32, 2, column, target, sizeof target};
    tenfuse_tensor loss = TENFUSE_TENSOR_INIT;
    check(tenfuse_call_set_input(call, "x", &given));
    check(tenfuse_call_set_input(call, "target", &wanted));
    check(tenfuse_call_run(call));
    check(tenfuse_call_output(call, "loss", &loss));
    return *(const float *)loss.data;
}

static const float *weight(tenfuse_call *call, const char *name) {
    tenfuse_tensor tensor = TENFUSE_TENSOR_INIT;
    check(tenfuse_call_carried(call, name, &tensor));
    return (const float *)tensor.data;
}

int main(void) {
    tenfuse_model *model;
    tenfuse_call *call;
    check(tenfuse_model_create(&tenfuse_object_step, NULL, &model));
    check(tenfuse_call_create(model, &call));
    carry_state(model, call);
    for (int number = 0; number < 300; number++) {
        const float loss = step(call);
        if (number % 100 == 0) printf("step %d: loss %.4f\n", number, loss);
    }
    const float *slopes = weight(call, "slopes"), *offset = weight(call, "offset");
    printf("slopes %.2f and %.2f, offset %.2f\n", slopes[0], slopes[1], offset[0]);
    tenfuse_call_free(call);
    tenfuse_model_free(model);
    return 0;
}
