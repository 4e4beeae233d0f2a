/* Opens, runs and closes two libraries again and again, with a failing call each time. */
#include <stdlib.h>

#include "first.h"
#include "second.h"

int main(int count, char **arguments) {
  static float rows[64][4];
  int64_t shape[] = {64, 4}, indices[] = {0, 9}, two = 2;
  DLTensor x = {rows, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  DLTensor inputs[] = {x, {indices, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &two, NULL, 0}};
  for (int cycle = 0; count > 1 && cycle < atoi(arguments[1]); cycle++) {
    first_program *first;
    second_program *second;
    DLManagedTensorVersioned *a[first_OUTPUT_COUNT], *b[second_OUTPUT_COUNT];
    if (first_open(cycle % 3, &first) || second_open(2, &second)) return 1;
    indices[1] = 9;
    if (first_run(first, &x, a) || second_run(second, inputs, b)) return 2;
    for (int i = 0; i < second_OUTPUT_COUNT; i++) b[i]->deleter(b[i]);
    indices[1] = 64;
    if (second_run(second, inputs, b) != second_RUN_FAILED) return 3;
    first_close(first);
    second_close(second);
    for (int i = 0; i < first_OUTPUT_COUNT; i++) a[i]->deleter(a[i]);
  }
  return 0;
}
