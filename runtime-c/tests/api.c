/* Two models in one program, and each way to misuse the interface. */

#include <pthread.h>

#include "check.h"
#include "doubling.h"
#include "look-up.h"

static const char *const NEXT = "*/ ?\?/\n#error \xc3\xa9\\";

static tenfuse_tensor vector(tenfuse_dtype dtype, const int64_t *length, const void *data) {
    tenfuse_tensor tensor = TENFUSE_TENSOR_INIT;
    tensor.dtype = dtype;
    tensor.rank = 1;
    tensor.shape = length;
    tensor.data = data;
    tensor.bytes = (size_t)*length * (dtype == TENFUSE_I64 ? 8 : 4);
    return tensor;
}

static tenfuse_status look_up(tenfuse_call *call, int64_t count, const int64_t *ids) {
    tenfuse_tensor tensor = vector(TENFUSE_I64, &count, ids);
    OK(tenfuse_call_set_input(call, "ids", &tensor));
    return tenfuse_call_run(call);
}

static tenfuse_tensor output(const tenfuse_call *call, const char *name) {
    tenfuse_tensor tensor = TENFUSE_TENSOR_INIT;
    OK(tenfuse_call_output(call, name, &tensor));
    return tensor;
}

/* The handle is freed at once, since a call keeps its model alive. */
static tenfuse_call *call_of(const tenfuse_object *object, const tenfuse_options *options) {
    tenfuse_model *model;
    tenfuse_call *call;
    OK(tenfuse_model_create(object, options, &model));
    OK(tenfuse_call_create(model, &call));
    tenfuse_model_free(model);
    return call;
}

static void ports_are_described(const tenfuse_model *model) {
    size_t count;
    tenfuse_port port = TENFUSE_PORT_INIT;
    CHECK(tenfuse_model_input_count(model, &count) == TENFUSE_OK && count == 3);
    CHECK(tenfuse_model_output_count(model, &count) == TENFUSE_OK && count == 2);
    OK(tenfuse_model_input(model, 0, &port));
    CHECK(!strcmp(port.name, "ids") && port.dtype == TENFUSE_I64 && !port.optional);
    OK(tenfuse_model_input(model, 1, &port));
    CHECK(!strcmp(port.name, "scale") && port.rank == 0 && port.optional);
    OK(tenfuse_model_output(model, 0, &port));
    CHECK(port.dtype == TENFUSE_F32 && port.rank == 2 && port.shape[0] == -1 && port.shape[1] == 3);
    CHECK(!strcmp(port.sizes[0], "n") && !strcmp(port.sizes[1], "3"));
    OK(tenfuse_model_output(model, 1, &port));
    CHECK(!strcmp(port.name, NEXT));

    FAILS(tenfuse_model_output(model, 2, &port), ARGUMENT, "no output 2");
    FAILS(tenfuse_model_input(NULL, 0, &port), ARGUMENT, "model is null");
    FAILS(tenfuse_model_input(model, 0, NULL), ARGUMENT, "port is null");
    FAILS(tenfuse_model_input_count(model, NULL), ARGUMENT, "count is null");
    port.struct_size += 8;
    FAILS(tenfuse_model_input(model, 0, &port), ARGUMENT, "TENFUSE_PORT_INIT");
}

static void defaults_and_draws_apply_to_each_run(const tenfuse_options *options) {
    const int64_t ids[] = {2, 0}, draw = 41;
    const float half = 0.5f, doubled[] = {1210, 12100, 12, 402, 4020, 4};
    tenfuse_call *call = call_of(&tenfuse_object_look_up, options);
    tenfuse_tensor scale = {sizeof scale, TENFUSE_F32, 0, NULL, &half, sizeof half};
    tenfuse_tensor chosen = {sizeof chosen, TENFUSE_I64, 0, NULL, &draw, sizeof draw};
    OK(tenfuse_call_set_input(call, "scale", &scale));
    OK(tenfuse_call_set_input(call, "tenfuse.draw", &chosen));
    OK(look_up(call, 1, ids));
    CHECK(*(const float *)output(call, "y").data == 302.5f);
    CHECK(*(const int64_t *)output(call, NEXT).data == 42);
    for (int64_t run = 1; run <= 2; run++) {
        OK(look_up(call, 2, ids));
        tenfuse_tensor y = output(call, "y");
        CHECK(y.dtype == TENFUSE_F32 && y.rank == 2 && y.shape[0] == 2 && y.shape[1] == 3);
        CHECK(y.bytes == sizeof doubled && !memcmp(y.data, doubled, y.bytes));
        CHECK(*(const int64_t *)output(call, NEXT).data == run);
    }
    OK(look_up(call, 0, NULL));
    CHECK(output(call, "y").bytes == 0);
    tenfuse_call_free(call);
}

static void a_loop_runs_on_its_own_output(void) {
    const float values[] = {1, 2, 3};
    const int64_t length = 3;
    tenfuse_call *call = call_of(&tenfuse_object_second, NULL);
    tenfuse_tensor x = vector(TENFUSE_F32, &length, values);
    for (int64_t expected = 12; expected <= 96; expected *= 2) {
        OK(tenfuse_call_set_input(call, "x", &x));
        OK(tenfuse_call_run(call));
        x = output(call, "y");
        CHECK(x.shape[0] == expected);
        for (int64_t i = 0; i < expected; i++) CHECK(((const float *)x.data)[i] == values[i % 3]);
    }
    tenfuse_call_free(call);
}

static void bad_inputs_are_refused(void) {
    static const int64_t ids[1001] = {0, 7};
    const int64_t one = 1, negative = -1, huge = INT64_MAX;
    tenfuse_call *call = call_of(&tenfuse_object_look_up, NULL);
    const tenfuse_tensor good = vector(TENFUSE_I64, &one, ids);
    tenfuse_tensor bad = good;
    FAILS(tenfuse_call_output(call, "y", &bad), ARGUMENT, "has not run");
    FAILS(tenfuse_call_set_input(NULL, "ids", &good), ARGUMENT, "call is null");
    FAILS(tenfuse_call_set_input(call, NULL, &good), ARGUMENT, "name is null");
    FAILS(tenfuse_call_set_input(call, "ids", NULL), ARGUMENT, "tensor is null");
    FAILS(tenfuse_call_set_input(call, "id\xff", &good), INPUT, "it has 'ids', 'scale'");
    FAILS(tenfuse_call_run(NULL), ARGUMENT, "call is null");
    OK(tenfuse_call_set_input(call, "ids", &good));

#define REFUSED(change, status, words) \
    bad = good, change;                \
    FAILS(tenfuse_call_set_input(call, "ids", &bad), status, words)
    REFUSED(bad.struct_size = 0, ARGUMENT, "TENFUSE_TENSOR_INIT");
    REFUSED(bad.dtype = 0, ARGUMENT, "no dtype 0");
    REFUSED(bad.dtype = TENFUSE_F64, INPUT, "input 'ids': it must be i64[n], not f64");
    REFUSED(bad.rank = SIZE_MAX, INPUT, "of rank");
    REFUSED(bad.shape = NULL, ARGUMENT, "shape is null");
    REFUSED(bad.shape = &negative, INPUT, "negative");
    REFUSED(bad.shape = &huge, INPUT, "too large");
    REFUSED(bad.bytes = 7, INPUT, "needs 8 bytes, not 7");
    REFUSED(bad.data = NULL, ARGUMENT, "data is null");
    REFUSED(bad.data = (const char *)ids + 4, ARGUMENT, "not aligned to 8");

    FAILS(tenfuse_call_run(call), INPUT, "missing input 'ids'");
    FAILS(look_up(call, 1001, ids), INPUT, "too many ids");
    OK(look_up(call, 1, ids));
    FAILS(tenfuse_call_output(call, "z", &bad), INPUT, "no output 'z'");
    FAILS(look_up(call, 2, ids), INPUT, "index 7 is out of range");
    FAILS(tenfuse_call_output(call, "y", &bad), ARGUMENT, "last run failed");
    OK(look_up(call, 1, ids));
    tenfuse_call_free(call);
}

static void options_take_effect(void) {
    static const int64_t ids[1000], one = 1;
    tenfuse_options *options;
    FAILS(tenfuse_options_create(NULL), ARGUMENT, "options is null");
    FAILS(tenfuse_options_set_threads(NULL, 1), ARGUMENT, "options is null");
    OK(tenfuse_options_create(&options));
    FAILS(tenfuse_options_set_threads(options, SIZE_MAX), ARGUMENT, "at most");
    OK(tenfuse_options_set_threads(options, 3));
    OK(tenfuse_options_set_shared_weights(options, 1));
    defaults_and_draws_apply_to_each_run(options);

    OK(tenfuse_options_set_memory_limit(options, 4096));
    OK(tenfuse_options_set_depth_limit(options, 0));
    tenfuse_call *call = call_of(&tenfuse_object_look_up, options);
    FAILS(look_up(call, 1000, ids), MEMORY, "limit of 4096");
    OK(look_up(call, 1, ids));
    tenfuse_call_free(call);
    call = call_of(&tenfuse_object_second, options);
    tenfuse_tensor x = vector(TENFUSE_F32, &one, ids);
    OK(tenfuse_call_set_input(call, "x", &x));
    FAILS(tenfuse_call_run(call), INPUT, "nested deeper");
    tenfuse_call_free(call);
    tenfuse_options_free(options);
}

static void *run_many(void *model) {
    const float firsts[] = {402, 806, 1210};
    tenfuse_call *call;
    CHECK(!strcmp(tenfuse_last_error(), ""));
    OK(tenfuse_call_create(model, &call));
    for (int64_t run = 0; run < 300; run++) {
        const int64_t ids[] = {run % 3, 0, 1, 2};
        OK(look_up(call, 1 + run % 4, ids));
        CHECK(*(const float *)output(call, "y").data == firsts[run % 3]);
    }
    FAILS(tenfuse_call_run(call), INPUT, "missing");
    tenfuse_call_free(call);
    return NULL;
}

static void an_output_is_carried_to_the_next_run(void) {
    const int64_t length = 3;
    const float values[] = {1, 2, 3};
    tenfuse_call *call = call_of(&tenfuse_object_second, NULL);
    tenfuse_tensor x = vector(TENFUSE_F32, &length, values), held = TENFUSE_TENSOR_INIT;
    FAILS(tenfuse_call_carry(call, "y", "z"), INPUT, "no input 'z'");
    OK(tenfuse_call_carry(call, "y", "x"));
    FAILS(tenfuse_call_carry(call, "y", "x"), INPUT, "carried twice");
    FAILS(tenfuse_call_carried(call, "x", &held), INPUT, "no value");
    OK(tenfuse_call_set_input(call, "x", &x));
    OK(tenfuse_call_run(call));
    OK(tenfuse_call_run(call));
    FAILS(tenfuse_call_output(call, "y", &held), INPUT, "is carried");
    FAILS(tenfuse_call_carry(call, "y", "x"), ARGUMENT, "reset it first");

    const int64_t none = 0;
    x = vector(TENFUSE_F32, &none, NULL);
    OK(tenfuse_call_set_input(call, "x", &x));
    FAILS(tenfuse_call_run(call), INPUT, "n");
    OK(tenfuse_call_carried(call, "x", &held));
    CHECK(held.shape[0] == 24 && ((const float *)held.data)[23] == 3);

    OK(tenfuse_call_reset(call));
    FAILS(tenfuse_call_carried(call, "x", &held), INPUT, "no value");
    FAILS(tenfuse_call_run(call), INPUT, "missing");
    tenfuse_call_free(call);
}

static void threads_share_a_model_but_not_their_errors(tenfuse_model *model) {
    pthread_t threads[4];
    FAILS(tenfuse_call_create(model, NULL), ARGUMENT, "call is null");
    for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, run_many, model));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(!strcmp(tenfuse_last_error(), "call is null"));
}

/* No memory may be executable but what the loader mapped from files, and the kernel's own pages. */
static void nothing_else_is_executable(void) {
    char line[4352], permissions[5];
    unsigned long inode;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps)) {
        CHECK(sscanf(line, "%*s %4s %*s %*s %lu", permissions, &inode) == 2);
        CHECK(permissions[2] != 'x' || (permissions[1] != 'w' && (inode || strstr(line, "[v"))));
    }
    fclose(maps);
}

int main(void) {
    static const int64_t junk[16];
    tenfuse_model *model, *none;
    OK(tenfuse_model_create(&tenfuse_object_look_up, NULL, &model));
    none = model;
    FAILS(tenfuse_model_create(NULL, NULL, &none), ARGUMENT, "object is null");
    CHECK(none == NULL);
    FAILS(tenfuse_model_create((const tenfuse_object *)junk, NULL, &none), OBJECT, "not an object");
    FAILS(tenfuse_model_create(&tenfuse_object_look_up, NULL, NULL), ARGUMENT, "model is null");
    ports_are_described(model);
    defaults_and_draws_apply_to_each_run(NULL);
    a_loop_runs_on_its_own_output();
    an_output_is_carried_to_the_next_run();
    bad_inputs_are_refused();
    options_take_effect();
    threads_share_a_model_but_not_their_errors(model);
    nothing_else_is_executable();
    tenfuse_model_free(model);
    tenfuse_model_free(NULL);
    tenfuse_call_free(NULL);
    tenfuse_options_free(NULL);
    return 0;
}
