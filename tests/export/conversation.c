// Uses an exported model's variables, rightly and wrongly. test_variables.py builds it.
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "chat.h"

// Appends x, and gives the element at `at` of all that has been appended.
static int say(chat_model *model, float x, int64_t at, float *y) {
    gearline_tensor in[CHAT_INPUTS] = {{&x, sizeof x, {1, 1}, 0}, {&at, sizeof at, {1}, 0}};
    gearline_tensor out[CHAT_OUTPUTS] = {{y, sizeof *y, {0}, 0}};
    return chat_run(model, in, out, NULL, 0);
}

int main(void) {
    char *weights = aligned_alloc(64, CHAT_WEIGHT_BYTES / 64 * 64 + 64);
    FILE *file = fopen("chat.weights", "rb");
    assert(fread(weights, CHAT_WEIGHT_BYTES, 1, file) == 1);
    fclose(file);
    chat_model *one, *other;
    assert(!chat_open(&one, weights, CHAT_WEIGHT_BYTES, 1) && !chat_open(&other, weights, CHAT_WEIGHT_BYTES, 2));

    float y, past[100];
    int64_t runs;
    gearline_tensor log = {NULL, 0, {0}, 0}, count = {&runs, sizeof runs, {0}, 0};
    assert(!chat_get_variable(one, CHAT_VARIABLE_RUNS, &count) && runs == 7);
    for (int i = 0; i < 100; i++) {
        assert(say(one, -1, 1000, &y) == GEARLINE_INVALID_INPUT);
        assert(!say(one, (float)i, i / 2, &y) && y == (float)(i / 2) && !*chat_error(one));
    }
    assert(!chat_get_variable(one, CHAT_VARIABLE_RUNS, &count) && runs == 107);
    assert(chat_get_variable(one, CHAT_VARIABLE_PAST, &log) == GEARLINE_SMALL_OUTPUT && log.bytes == sizeof past);
    log.data = past, log.capacity = sizeof past;
    assert(!chat_get_variable(one, CHAT_VARIABLE_PAST, &log) && log.shape[1] == 100 && past[99] == 99);

    assert(!chat_set_variable(other, CHAT_VARIABLE_PAST, &log) && !chat_truncate(other, 10));
    assert(!say(other, 0.5f, 10, &y) && y == 0.5f && !say(other, 0, 9, &y) && y == 9);
    assert(!say(one, 0, 10, &y) && y == 10);

    assert(chat_truncate(other, 13) == GEARLINE_INVALID_INPUT && strstr(chat_error(other), "its length is 12"));
    assert(chat_truncate(other, -1) == GEARLINE_INVALID_ARGUMENT);
    assert(chat_get_variable(other, CHAT_VARIABLES, &log) == GEARLINE_INVALID_ARGUMENT);
    assert(chat_set_variable(other, -1, &log) == GEARLINE_INVALID_ARGUMENT);
    assert(chat_set_variable(other, 0, NULL) == GEARLINE_INVALID_ARGUMENT && chat_reset(NULL) == GEARLINE_INVALID_ARGUMENT);
    assert(chat_run(other, NULL, &log, NULL, 0) == GEARLINE_INVALID_ARGUMENT);
    int64_t lengths[] = {101, -1, INT64_MAX};
    for (int i = 0; i < 3; i++) {
        log.shape[1] = lengths[i];
        assert(chat_set_variable(other, CHAT_VARIABLE_PAST, &log) == GEARLINE_INVALID_INPUT);
    }
    assert(!say(other, 0, 10, &y) && y == 0.5f);
    log.shape[0] = 2, log.shape[1] = 50;
    assert(!chat_set_variable(other, CHAT_VARIABLE_PAST, &log) && say(other, 0, 0, &y) == GEARLINE_INVALID_INPUT);
    assert(strstr(chat_error(other), "Variable 'past' has length 2 on axis 0, but batch is 1"));

    assert(!chat_reset(other) && !say(other, 3, -1, &y) && y == 3);
    assert(!chat_get_variable(other, CHAT_VARIABLE_RUNS, &count) && runs == 8);
    chat_close(one);
    chat_close(other);
    free(weights);
    return 0;
}
