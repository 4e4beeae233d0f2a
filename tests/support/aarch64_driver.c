/* Runs one segment on an image of memory. Usage: driver IMAGE LIBRARY...
 *
 * The image is mapped at ORIGIN and starts with a Head. Where a routine's address belongs, it has
 * the number of a library, counting from 1. aarch64.py defines the macros.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct Head {
    int64_t runner, worker, count;
    int64_t *entries, *bases, *pool, *seat;
};

static void *routine(char **libraries, int64_t number) {
    if (number == 0) return NULL;
    void *library = dlopen(libraries[number - 1], RTLD_NOW);
    if (library == NULL) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    return dlsym(library, "kernel");
}

int main(int argc, char **argv) {
    char **libraries = argv + 2;
    int file = open(argv[1], O_RDWR);
    size_t size = lseek(file, 0, SEEK_END);
    struct Head *head =
        mmap((void *)ORIGIN, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    if (head == MAP_FAILED) {
        perror("mmap");
        return 1;
    }
    int64_t *entry = head->entries;
    for (int64_t step = 0; step < head->count; step++, entry += entry[LENGTH]) {
        entry[FUNCTION] = (int64_t)routine(libraries, entry[FUNCTION]);
        entry[HELPER] = (int64_t)routine(libraries, entry[HELPER]);
    }
    pthread_t second;
    sem_init((sem_t *)(head->seat + SEMAPHORE), 0, 0);
    pthread_create(&second, NULL, routine(libraries, head->worker), head->seat);
    void (*run)(int64_t *, int64_t *, int64_t, int64_t *, int64_t) =
        routine(libraries, head->runner);
    run(head->pool, head->entries, head->count, head->bases, 2);
    _exit(0);
}
