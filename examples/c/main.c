/* Runs examples/encoder.tfir from C, at two lengths. docs/deploy.md says how to build it. */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "encoder.h"

static void check(tenfuse_status status) {
    if (status != TENFUSE_OK) {
        fprintf(stderr, "error %d: %s\n", (int)status, tenfuse_last_error());
        exit(1);
    }
}

static void print_port(const char *kind, const tenfuse_port *port) {
    printf("%s %s [", kind, port->name);
    for (size_t axis = 0; axis < port->rank; axis++) {
        printf("%s%s", axis ? ", " : "", port->sizes[axis]);
    }
    printf("]\n");
}

static void describe(const tenfuse_model *model) {
    size_t inputs, outputs;
    tenfuse_port port = TENFUSE_PORT_INIT;
    check(tenfuse_model_input_count(model, &inputs));
    for (size_t index = 0; index < inputs; index++) {
        check(tenfuse_model_input(model, index, &port));
        print_port("input", &port);
    }
    check(tenfuse_model_output_count(model, &outputs));
    for (size_t index = 0; index < outputs; index++) {
        check(tenfuse_model_output(model, index, &port));
        print_port("output", &port);
    }
}

static void encode(tenfuse_call *call, int64_t length) {
    static const int64_t tokens[] = {101, 7, 42, 318, 999, 12, 64, 102};
    static const int64_t mask[] = {1, 1, 1, 1, 1, 1, 1, 1};
    const int64_t shape[] = {1, length};

    tenfuse_tensor input = TENFUSE_TENSOR_INIT;
    input.dtype = TENFUSE_I64;
    input.rank = 2;
    input.shape = shape;
    input.bytes = (size_t)length * sizeof(int64_t);
    input.data = tokens;
    check(tenfuse_call_set_input(call, "input_ids", &input));
    input.data = mask;
    check(tenfuse_call_set_input(call, "attention_mask", &input));
    check(tenfuse_call_run(call));

    tenfuse_tensor output = TENFUSE_TENSOR_INIT;
    check(tenfuse_call_output(call, "hidden", &output));
    const float *values = (const float *)output.data;
    printf("%" PRId64 " tokens give %zu floats: %.3f, %.3f, ...\n", length,
           output.bytes / sizeof(float), values[0], values[1]);
}

int main(void) {
    tenfuse_model *model;
    tenfuse_call *call;
    check(tenfuse_model_create(&tenfuse_object_encoder, NULL, &model));
    check(tenfuse_call_create(model, &call));
    describe(model);
    encode(call, 3);
    encode(call, 8);
    tenfuse_call_free(call);
    tenfuse_model_free(model);
    return 0;
}
