"""Writes a C library's header."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from string import Template

from planish.executable.signature import Port
from planish.export import dlpack
from planish.export.abi import Result

_TEMPLATE = Template("""\
/* A model compiled by planish, for $targets.
 *
 * Inputs:
$inputs
 * Outputs:
$outputs
 */
#ifndef ${name}_H_INCLUDED
#define ${name}_H_INCLUDED

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What this library uses of DLPack 1. To have all of it, include dlpack.h before this file. */
#if !defined(DLPACK_MAJOR_VERSION) && !defined(PLANISH_DLPACK)
#define PLANISH_DLPACK
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3 } DLDeviceType;
typedef enum {
$codes
} DLDataTypeCode;
typedef struct { uint32_t major, minor; } DLPackVersion;
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides;
  uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensorVersioned {
  DLPackVersion version;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

enum { ${name}_INPUT_COUNT = $input_count, ${name}_OUTPUT_COUNT = $output_count };

/* What ${name}_open and ${name}_run return. */
enum {
$results
};

typedef struct ${name}_program ${name}_program;

typedef struct {
  const char *name; /* UTF-8 */
  DLDataType dtype;
  int32_t ndim;         /* -1 if it varies */
  const int64_t *shape; /* -1 for a size that varies */
} ${name}_port;

/* Starts a program's threads. With 0 there is one for each core that the process may use. */
int ${name}_open(int threads, ${name}_program **program);

/* Many threads may run one program at once. Both arrays are in the order above.
 * Inputs are contiguous (strides may be NULL), and are not changed. An element that is narrower
 * than a byte takes a whole one. The caller owns each output, and calls its deleter.
 * After a failure every output is NULL. */
int ${name}_run(${name}_program *program, const DLTensor *inputs,
    DLManagedTensorVersioned **outputs);

/* Ends the threads and frees the memory. No run may be under way. Outputs stay valid. */
void ${name}_close(${name}_program *program);

/* The message of this thread's last failure. */
const char *${name}_error(void);

/* NULL past the last. */
const ${name}_port *${name}_input(int number);
const ${name}_port *${name}_output(int number);

#ifdef __cplusplus
}
#endif

#endif
""")


def header_text(
    name: str, targets: Sequence[str], inputs: Sequence[Port], outputs: Sequence[Port]
) -> str:
    return _TEMPLATE.substitute(
        name=name,
        targets=", ".join(targets),
        inputs=_listed(inputs),
        outputs=_listed(outputs),
        input_count=len(inputs),
        output_count=len(outputs),
        codes=",\n".join(f"  {key} = {code}" for key, code in dlpack.CODES.items()),
        results=",\n".join(f"  {name}_{result.name.upper()} = {result}" for result in Result),
    )


def _listed(ports: Sequence[Port]) -> str:
    lines = []
    for number, port in enumerate(ports):
        sizes = (
            _quoted(n) if isinstance(n, str) else "?" if n is None else str(n)
            for n in port.shape or ()
        )
        shape = "of any rank" if port.shape is None else f"[{', '.join(sizes)}]"
        lines.append(f" *   {number}: {_quoted(port.name)} {port.dtype} {shape}")
    return "\n".join(lines) or " *   none"


def _quoted(text: str) -> str:
    """Return ASCII that can neither end a comment, nor start one, nor make a trigraph."""
    return re.sub(r"[*\x7f]|(?<=\?)\?", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text))
