/* Loads a linked image as the runtime does, and prints what one of its functions makes of the number 2.
   Usage: run_image FILE ENTRY [IMPORT SLOT]... */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    const size_t room = 1 << 20;
    char *image = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!fread(image, 1, room, fopen(argv[1], "rb"))) return 1;
    void *libm = dlopen("libm.so.6", RTLD_NOW);
    for (int i = 3; i < argc; i += 2) *(void **)(image + atol(argv[i + 1])) = dlsym(libm, argv[i]);
    if (mprotect(image, room, PROT_READ | PROT_EXEC)) return 1;
    printf("%.17g\n", ((double (*)(double))(image + atol(argv[2])))(2.0));
    return 0;
}
