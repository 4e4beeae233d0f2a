/* Runs a model whose one input is float32 [rows, 4], and prints its first output.
 *
 *   planish compile model.onnx -o libmodel.so
 *   cc examples/run_library.c -I. -L. -lmodel -Wl,-rpath,. -o run_library
 */
#include <stdio.h>

#include "model.h"

int main(void) {
  float rows[2][4] = {{1, -2, 3, -4}, {5, 6, -7, 8}};
  int64_t shape[] = {2, 4};
  DLTensor input = {rows, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  DLManagedTensorVersioned *outputs[model_OUTPUT_COUNT];
  model_program *program;

  if (model_open(0, &program) || model_run(program, &input, outputs)) {
    fprintf(stderr, "%s\n", model_error());
    model_close(program);
    return 1;
  }
  const DLTensor *first = &outputs[0]->dl_tensor;
  int64_t count = 1;
  for (int axis = 0; axis < first->ndim; axis++) count *= first->shape[axis];
  for (int64_t i = 0; i < count; i++) printf("%g\n", ((const float *)first->data)[i]);

  for (int i = 0; i < model_OUTPUT_COUNT; i++) outputs[i]->deleter(outputs[i]);
  model_close(program);
  return 0;
}
