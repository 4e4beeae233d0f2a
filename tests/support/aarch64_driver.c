/* Runs one segment on an image of memory. Usage: driver IMAGE
 *
 * The image is mapped at ORIGIN and starts with a Head. aarch64.py defines the macros.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

struct Import {
    const char *name;
    void **address;
};

struct Head {
    void (*run)(int64_t *header, int64_t *frames, int64_t trips, int64_t *values);
    void *(*worker)(void *seat);
    int64_t *header, *frame, *values, *seat;
    struct Import *imports;
};

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR), access = PROT_READ | PROT_WRITE | PROT_EXEC;
    size_t size = lseek(file, 0, SEEK_END);
    struct Head *head = mmap((void *)ORIGIN, size, access, MAP_SHARED | MAP_FIXED, file, 0);
    if (head == MAP_FAILED) {
        perror("mmap");
        return 1;
    }
    for (struct Import *each = head->imports; each->name; each++)
        *each->address = dlsym(RTLD_DEFAULT, each->name);
    pthread_t second;
    sem_init((sem_t *)(head->seat + SEMAPHORE), 0, 0);
    pthread_create(&second, NULL, head->worker, head->seat);
    head->run(head->header, head->frame, 1, head->values);
    _exit(0);
}
