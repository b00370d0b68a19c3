// Runs an exported model on inputs from raw files, with no Python, and writes output0.bin, output1.bin and so on.
//
//     gearline export model.onnx -o build --name model
//     cc -I build examples/run_model.c build/model.o -lm -pthread -o run_model
//     ./run_model build/model.weights 2 x.bin 1,3,224,224
//
// After the weights and the number of threads come a file and a shape for each input, in the header's order.
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

static void fail(const char *subject) {
    perror(subject);
    exit(1);
}

// A mapping is aligned as the weights must be, and processes share it.
static void *map(const char *path, size_t *bytes) {
    struct stat status;
    int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &status)) fail(path);
    *bytes = (size_t)status.st_size;
    void *data = *bytes ? mmap(NULL, *bytes, PROT_READ, MAP_SHARED, file, 0) : NULL;
    if (data == MAP_FAILED) fail(path);
    close(file);
    return data;
}

static void *allocate(size_t bytes) {
    void *data = aligned_alloc(64, bytes / 64 * 64 + 64);
    if (!data) fail("memory");
    return data;
}

static void check(int code, const model_model *model) {
    if (code == GEARLINE_OK) return;
    fprintf(stderr, "error %d: %s\n", code, model_error(model));
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 3 + 2 * MODEL_INPUTS) {
        fprintf(stderr, "usage: %s WEIGHTS THREADS FILE SHAPE ..., for %d inputs\n", argv[0], MODEL_INPUTS);
        return 2;
    }
    static gearline_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS];
    const int input_ranks[] = MODEL_INPUTS_RANKS, output_ranks[] = MODEL_OUTPUTS_RANKS;
    for (int i = 0; i < MODEL_INPUTS; i++) {
        inputs[i].data = map(argv[3 + 2 * i], &inputs[i].capacity);
        char *text = argv[4 + 2 * i];
        for (int axis = 0; axis < input_ranks[i]; axis++) inputs[i].shape[axis] = strtoll(text + (*text == ','), &text, 10);
        if (input_ranks[i] && *text) {
            fprintf(stderr, "%s is not a shape of %d lengths with commas between.\n", argv[4 + 2 * i], input_ranks[i]);
            return 2;
        }
    }

    size_t weight_bytes, workspace_bytes;
    const void *weights = map(argv[1], &weight_bytes);
    model_model *model;
    int code = model_open(&model, weights, weight_bytes, atoi(argv[2]));
    if (code != GEARLINE_OK) {
        fprintf(stderr, "error %d: %s\n", code,
                code == GEARLINE_INVALID_WEIGHTS   ? "These are not this model's weights."
                : code == GEARLINE_UNSUPPORTED_CPU ? "The model was compiled for another processor."
                : code == GEARLINE_OUT_OF_MEMORY   ? "There is not enough memory."
                                                   : "THREADS must be from 1 to 1024.");
        return 1;
    }
    check(model_plan(model, inputs, outputs, &workspace_bytes), model);
    void *workspace = allocate(workspace_bytes);

    // One round is enough, unless the size of an output depends on the inputs' values.
    do {
        for (gearline_tensor *y = outputs; y < outputs + MODEL_OUTPUTS; y++) {
            if (y->bytes == GEARLINE_UNKNOWN || y->bytes <= y->capacity) continue;
            free(y->data);
            y->data = allocate(y->capacity = y->bytes);
        }
        code = model_run(model, inputs, outputs, workspace, workspace_bytes);
    } while (code == GEARLINE_SMALL_OUTPUT);
    check(code, model);

    for (int i = 0; i < MODEL_OUTPUTS; i++) {
        char path[32];
        snprintf(path, sizeof path, "output%d.bin", i);
        FILE *file = fopen(path, "wb");
        if (!file || (outputs[i].bytes && !fwrite(outputs[i].data, outputs[i].bytes, 1, file)) || fclose(file)) fail(path);
        printf("%s", path);
        for (int axis = 0; axis < output_ranks[i]; axis++) printf(" %" PRId64, outputs[i].shape[axis]);
        printf("\n");
        free(outputs[i].data);
    }
    free(workspace);
    model_close(model);
    return 0;
}
