// Uses two exported models at once, rightly and wrongly. test_export.py builds it.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lookup.h"
#include "sum.h"

static char *load(const char *path, size_t bytes) {
    char *data = aligned_alloc(64, bytes / 64 * 64 + 128);
    FILE *file = fopen(path, "rb");
    assert(fread(data, 1, bytes + 1, file) == bytes);
    fclose(file);
    return data;
}

static int threads(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static lookup_model *lookup;
static gearline_tensor in[LOOKUP_INPUTS], out[LOOKUP_OUTPUTS];

static void expect(int code, const char *text, void *workspace, size_t bytes) {
    int got = lookup_run(lookup, in, out, workspace, bytes);
    if (got == code && strstr(lookup_error(lookup), text)) return;
    fprintf(stderr, "wanted %d, %s; got %d, %s\n", code, text, got, lookup_error(lookup));
    exit(1);
}

// Makes one mistake, and takes it back.
#define WITH(place, wrong, code, text) \
    do { __typeof__(place) right = place; place = wrong; expect(code, text, NULL, 0); place = right; } while (0)

int main(void) {
    char *sum_weights = load("sum.weights", SUM_WEIGHT_BYTES), *weights = load("lookup.weights", LOOKUP_WEIGHT_BYTES);
    sum_model *sum;
    assert(lookup_open(&lookup, sum_weights, SUM_WEIGHT_BYTES, 1) == GEARLINE_INVALID_WEIGHTS && !lookup);
    assert(lookup_open(&lookup, weights + 8, LOOKUP_WEIGHT_BYTES, 1) == GEARLINE_INVALID_WEIGHTS);
    weights[LOOKUP_WEIGHT_BYTES - 1] ^= 1;
    assert(lookup_open(&lookup, weights, LOOKUP_WEIGHT_BYTES, 1) == GEARLINE_INVALID_WEIGHTS);
    weights[LOOKUP_WEIGHT_BYTES - 1] ^= 1;
    assert(LOOKUP_WEIGHT_BYTES > 32);  // more than the stamp
    for (size_t place = 0; place < LOOKUP_WEIGHT_BYTES; place++) {
        weights[place] ^= 1 << place % 8;
        assert(lookup_open(&lookup, weights, LOOKUP_WEIGHT_BYTES, 1) == GEARLINE_INVALID_WEIGHTS);
        weights[place] ^= 1 << place % 8;
    }
    assert(lookup_open(&lookup, weights, LOOKUP_WEIGHT_BYTES, -1) == GEARLINE_INVALID_ARGUMENT);
    assert(lookup_run(NULL, in, out, NULL, 0) == GEARLINE_INVALID_ARGUMENT);
    lookup_close(NULL);
    assert(!lookup_open(&lookup, weights, LOOKUP_WEIGHT_BYTES, 3) && !sum_open(&sum, sum_weights, SUM_WEIGHT_BYTES, 2));
    assert(threads() == 4);

    float x[] = {1, 2}, total[2];
    gearline_tensor one = {x, sizeof x, {2}}, terms[SUM_INPUTS] = {one, one, one, one}, result = {total, sizeof total};
    assert(!sum_run(sum, terms, &result, NULL, 0) && total[0] == 4 && total[1] == 8);
    terms[0].shape[0] = 3;
    assert(sum_run(sum, terms, &result, NULL, 0) == GEARLINE_INVALID_INPUT);
    assert(!strcmp(sum_error(sum), "Input 'x */ \"%s%n\" ?\?/' has length 3 on axis 0, and must have 2."));

    float table[] = {5, 7, 5}, bias[] = {1, 2}, y[2];
    int64_t at[] = {0, -1};
    in[LOOKUP_INPUT_TABLE] = (gearline_tensor){table, sizeof table, {3}};
    in[LOOKUP_INPUT_AT] = (gearline_tensor){at, sizeof at, {2}};
    out[LOOKUP_OUTPUT_Y] = (gearline_tensor){y, sizeof y};
    expect(GEARLINE_OK, "", NULL, 0);
    assert(y[0] == 10.5f && y[1] == 31 && out[0].shape[0] == 2 && out[0].bytes == 8); // with the default bias
    in[LOOKUP_INPUT_BIAS] = (gearline_tensor){bias, sizeof bias, {2}};

    WITH(at[1], 77, GEARLINE_INVALID_INPUT, "77");
    WITH(in[0].shape[0], 101, GEARLINE_INVALID_INPUT, "n must be 1 to 100");
    WITH(in[1].shape[0], -1, GEARLINE_INVALID_INPUT, "has length -1");
    WITH(in[2].shape[0], 1, GEARLINE_INVALID_INPUT, "but m is 2 in 'at'");
    WITH(in[0].shape[0], 4, GEARLINE_INVALID_INPUT, "takes 16 bytes, but its data has room for 12");
    WITH(in[0].data, NULL, GEARLINE_INVALID_INPUT, "room for 0");
    WITH(in[0].data, (char *)table + 1, GEARLINE_INVALID_ARGUMENT, "multiple of 4");
    WITH(out[0].capacity, 7, GEARLINE_SMALL_OUTPUT, "takes 8 bytes");
    WITH(out[0].data, table + 1, GEARLINE_INVALID_ARGUMENT, "overlaps");
    assert(lookup_run(lookup, NULL, out, NULL, 0) == GEARLINE_INVALID_ARGUMENT);

    size_t bytes;
    assert(!lookup_plan(lookup, in, out, NULL) && !lookup_plan(lookup, in, out, &bytes) && bytes);
    char *workspace = aligned_alloc(64, bytes);
    expect(GEARLINE_OUT_OF_MEMORY, "need a workspace", workspace, bytes - 1);
    expect(GEARLINE_INVALID_ARGUMENT, "multiple of 64", workspace + 4, bytes);
    expect(GEARLINE_OK, "", workspace, bytes);
    assert(y[0] == 1.5f && y[1] == 4 && !*lookup_error(lookup));
    memset(workspace, 0x55, bytes);
    expect(GEARLINE_OK, "", NULL, 0);
    for (size_t i = 0; i < bytes; i++) assert(workspace[i] == 0x55);

    sum_close(sum);
    lookup_close(lookup);
    // A thread that has been joined may stay listed for a moment.
    for (int i = 0; i < 5000 && threads() > 1; i++) nanosleep(&(struct timespec){0, 1000000}, NULL);
    assert(threads() == 1);
    return 0;
}
