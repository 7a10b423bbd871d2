// Runs the kernels for out_of_process.py, which can't load them under an emulator or a sanitizer.
// The two map one file at the same address, so the pointers in it mean the same to both.

#define _GNU_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ops.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

typedef struct Pool Pool;
Pool *pool_open(int count);
void pool_close(Pool *pool);
void pool_run(Pool *pool, const Op *ops, int count, const Step *step);

int main(int argc, char **argv) {
    void *start = (void *)strtoull(argv[2], NULL, 10);
    size_t size = strtoull(argv[3], NULL, 10), a, b, c;
    int file = open(argv[1], O_RDWR);
    if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != start) return 2;
    ASAN_POISON_MEMORY_REGION(start, size);
    Pool *pool = NULL;
    char word[64];
    while (scanf("%63s %zu %zu %zu", word, &a, &b, &c) == 4) {
        void *answer = NULL;
        if (!strcmp(word, "allocated")) {
            ASAN_UNPOISON_MEMORY_REGION((void *)a, b);
        } else if (!strcmp(word, "threads")) {
            if (pool) pool_close(pool);
            pool = pool_open(a);
        } else if (!strcmp(word, "run")) {
            pool_run(pool, (const Op *)a, b, (const Step *)c);
        } else {
            answer = dlsym(RTLD_DEFAULT, word);
        }
        printf("%zu\n", (size_t)answer);
        fflush(stdout);
    }
    if (pool) pool_close(pool);
    return 0;
}
