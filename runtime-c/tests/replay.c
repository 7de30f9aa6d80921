/* Runs the object `tenfuse_object_model` with every symbolic size set to its argument. It saves the
 * inputs, which are i64, and its first output, and prints the options that give `tenfuse run` the
 * same inputs. If the model cannot be created, it prints why and exits with that status. */

#include "check.h"

extern const tenfuse_object tenfuse_object_model;

static void save(const char *path, const char *header, const tenfuse_tensor *tensor) {
    FILE *file = fopen(path, "wb");
    CHECK(file);
    if (header) fprintf(file, "\x93NUMPY%c%c%c%c%-117s\n", 1, 0, 118, 0, header);
    CHECK(fwrite(tensor->data, 1, tensor->bytes, file) == tensor->bytes && !fclose(file));
}

int main(int argc, char **argv) {
    static int64_t values[4096];
    tenfuse_model *model;
    tenfuse_call *call;
    tenfuse_port port = TENFUSE_PORT_INIT;
    size_t inputs;
    CHECK(argc == 2 && atoi(argv[1]) <= 64);
    tenfuse_status status = tenfuse_model_create(&tenfuse_object_model, NULL, &model);
    if (status != TENFUSE_OK) return puts(tenfuse_last_error()), status;

    const int64_t shape[] = {atoi(argv[1]), atoi(argv[1])};
    tenfuse_tensor tensor = {sizeof tensor, TENFUSE_I64, 2, shape, values, 0};
    tensor.bytes = (size_t)(shape[0] * shape[1]) * sizeof *values;
    for (int i = 0; i < 4096; i++) values[i] = i % 7 != 3;
    char header[118];
    sprintf(header, "{'descr': '<i8', 'fortran_order': False, 'shape': (%d, %d)}", (int)shape[0],
            (int)shape[1]);
    save("input.npy", header, &tensor);

    OK(tenfuse_call_create(model, &call));
    OK(tenfuse_model_input_count(model, &inputs));
    for (size_t index = 0; index < inputs; index++) {
        OK(tenfuse_model_input(model, index, &port));
        OK(tenfuse_call_set_input(call, port.name, &tensor));
        printf("--input=%s=input.npy\n", port.name);
    }
    OK(tenfuse_call_run(call));
    OK(tenfuse_model_output(model, 0, &port));
    OK(tenfuse_call_output(call, port.name, &tensor));
    save("output.bin", NULL, &tensor);
    tenfuse_call_free(call);
    tenfuse_model_free(model);
    return 0;
}
