/* A runtime for a native program with static shapes, by the contract in docs/file-format.md, with one helper thread.
   It runs in a folder with the files image, plan, context, weights and x, and writes y. It includes program.h, in
   which the test gives the program's symbols and registers. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "program.h"

enum { ROOM = 16 << 20 };

static int64_t load(const char *name) {
    void *memory = mmap(NULL, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (name && !fread(memory, 1, ROOM, fopen(name, "rb"))) exit(2);
    return (int64_t)memory;
}

int main(void) {
    int64_t image = load("image"), *context = (int64_t *)load("context");
    int64_t *team = (int64_t *)load(NULL), *seats = (int64_t *)load(NULL);
    void *libm = dlopen("libm.so.6", RTLD_NOW);
    for (size_t i = 0; i < sizeof imports / sizeof *imports; i++)
        *(void **)(image + imports[i].slot) = dlsym(libm, imports[i].name);
    mprotect((void *)image, ROOM, PROT_READ | PROT_EXEC);
    __builtin___clear_cache((char *)image, (char *)image + ROOM);

    pthread_t helper;
    sem_init((sem_t *)(team + Team_DESKS + Desk_SEMAPHORE), 0, 0);
    pthread_create(&helper, NULL, (void *(*)(void *))(image + gearline_worker), team + Team_DESKS);
    team[Team_SIZE] = 1;
    seats[Seat_WORDS + Seat_HELP] = image + gearline_help;
    seats[Seat_WORDS + Seat_CONTEXT] = (int64_t)context;
    seats[Seat_WORDS + Seat_NUMBER] = 1;

    context[Context_PLAN] = load("plan");
    context[Context_IMAGE] = image;
    context[Context_WEIGHTS] = load("weights");
    context[Context_THREADS] = 2;
    context[Context_SEATS] = (int64_t)seats;
    context[Context_TEAM] = (int64_t)team;
    context[Context_INVITE] = image + gearline_invite;
    context[INPUT] = load("x");
    context[OUTPUT] = load(NULL);

    int64_t status;
    while ((status = ((int64_t(*)(int64_t *))(image + gearline_run))(context)) != Status_DONE) {
        if (status == Status_FAULT) return 1;
        if (status == Status_NEED_MEMORY) {
            context[regions[context[Context_DETAIL]].address] = load(NULL);
            context[regions[context[Context_DETAIL]].capacity] = ROOM;
        }
    }
    return !fwrite((void *)context[OUTPUT], OUTPUT_BYTES, 1, fopen("y", "wb"));
}
