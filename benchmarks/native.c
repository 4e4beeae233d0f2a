/* For native.py: `native THREADS SECONDS INPUTS OUTPUTS` runs a library once, and then for so long,
 * printing each later latency. Each input is its rank, its shape and its elements. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static size_t bytes_of(const DLTensor *x) {
  size_t size = (x->dtype.bits + 7) / 8;
  for (int axis = 0; axis < x->ndim; axis++) size *= x->shape[axis];
  return size;
}

static void *next(FILE *file, size_t size) {
  void *data = malloc(size);
  if (fread(data, 1, size, file) != size) exit(2);
  return data;
}

static void run(model_program *program, const DLTensor *inputs, FILE *results) {
  DLManagedTensorVersioned *outputs[model_OUTPUT_COUNT];
  if (model_run(program, inputs, outputs)) exit(fprintf(stderr, "%s\n", model_error()));
  for (int i = 0; i < model_OUTPUT_COUNT; i++) {
    const DLTensor *y = &outputs[i]->dl_tensor;
    if (results) fwrite(y->data, 1, bytes_of(y), results);
    outputs[i]->deleter(outputs[i]);
  }
}

int main(int count, char **arguments) {
  if (count != 5) return 2;
  FILE *given = fopen(arguments[3], "rb");
  DLTensor inputs[model_INPUT_COUNT];
  for (int i = 0; i < model_INPUT_COUNT; i++) {
    int64_t rank = *(int64_t *)next(given, 8);
    inputs[i] = (DLTensor){NULL, {kDLCPU, 0}, rank, model_input(i)->dtype, next(given, 8 * rank)};
    inputs[i].data = next(given, bytes_of(&inputs[i]));
  }
  model_program *program;
  if (model_open(atoi(arguments[1]), &program)) return fprintf(stderr, "%s\n", model_error());
  run(program, inputs, fopen(arguments[4], "wb"));
  for (double start = now(), end = start + atof(arguments[2]); start < end; start = now()) {
    run(program, inputs, NULL);
    printf("%g\n", now() - start);
  }
  model_close(program);
}
