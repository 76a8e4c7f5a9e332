/* probe MODEL.rknn [RUNS]: loads the file, binds each port as the runtime describes it, and runs.
 *
 * It prints a line for each fact, with tabs between the fields. If a file in0 exists, that is the
 * first input as it is stored, and so on. The outputs are written to out0 and on.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "rknn_api.h"

uint64_t emulated_pool_bytes(void);

static void require(int succeeded, const char *call) {
  if (succeeded) return;
  printf("FAILED: %s\n", call);
  exit(2);
}

static FILE *file_of(const char *side, uint32_t index, const char *mode) {
  char name[32];
  snprintf(name, sizeof name, "%s%" PRIu32, side, index);
  return fopen(name, mode);
}

static void describe(const char *role, const rknn_tensor_attr *attr) {
  printf("port\t%s\t%s\t%s\t%s\t", role, get_type_string(attr->type), get_format_string(attr->fmt),
         get_qnt_type_string(attr->qnt_type));
  printf("%" PRIu32 "\t%" PRIu32 "\t%.9g\t%" PRId32 "\t%d\t", attr->size_with_stride, attr->w_stride,
         attr->scale, attr->zp, attr->fl);
  for (uint32_t axis = 0; axis < attr->n_dims; axis++) printf("%" PRIu32 " ", attr->dims[axis]);
  putchar('\n');
}

/* The runtime reports too small a size for an input whose planes it pads. */
static uint32_t bytes_of(const rknn_tensor_attr *attr) {
  if (attr->fmt != RKNN_TENSOR_NC1HWC2) return attr->size_with_stride;
  const uint32_t plane = attr->dims[2] * attr->dims[3];
  return plane > 1 ? attr->size_with_stride / plane * (plane + -plane % 4) : attr->size_with_stride;
}

static rknn_tensor_mem *bind_port(rknn_context context, int is_input, uint32_t index) {
  rknn_tensor_attr attr = {.index = index};
  const rknn_query_cmd query = is_input ? RKNN_QUERY_NATIVE_INPUT_ATTR : RKNN_QUERY_NATIVE_OUTPUT_ATTR;
  require(rknn_query(context, query, &attr, sizeof attr) == 0, "rknn_query");
  describe(is_input ? "input" : "output", &attr);
  const int holds_indices = attr.type == RKNN_TENSOR_INT32 || attr.type == RKNN_TENSOR_INT64;
  attr.pass_through = is_input && !holds_indices && attr.type != RKNN_TENSOR_FLOAT16;
  rknn_tensor_mem *memory = rknn_create_mem(context, bytes_of(&attr));
  require(memory != NULL, "rknn_create_mem");
  FILE *given = is_input ? file_of("in", index, "rb") : NULL;
  if (given) require(fread(memory->virt_addr, 1, memory->size, given) > 0, "fread");
  require(rknn_set_io_mem(context, memory, &attr) == 0, "rknn_set_io_mem");
  return memory;
}

int main(int count, char **words) {
  rknn_context context;
  rknn_sdk_version version;
  rknn_input_output_num ports;
  require(count > 1 && rknn_init(&context, words[1], 0, 0, NULL) == 0, "rknn_init");
  require(rknn_query(context, RKNN_QUERY_SDK_VERSION, &version, sizeof version) == 0, "rknn_query");
  printf("version\t%s\n", version.api_version);
  require(rknn_query(context, RKNN_QUERY_IN_OUT_NUM, &ports, sizeof ports) == 0, "rknn_query");
  rknn_tensor_mem *outputs[ports.n_output];
  for (uint32_t i = 0; i < ports.n_input; i++) bind_port(context, 1, i);
  for (uint32_t i = 0; i < ports.n_output; i++) outputs[i] = bind_port(context, 0, i);
  const int runs = count > 2 ? atoi(words[2]) : 1;
  for (int i = 0; i < runs; i++) require(rknn_run(context, NULL) == 0, "rknn_run");
  printf("memory\t%" PRIu64 "\n", emulated_pool_bytes());
  for (uint32_t i = 0; i < ports.n_output; i++) {
    FILE *file = file_of("out", i, "wb");
    require(file && fwrite(outputs[i]->virt_addr, 1, outputs[i]->size, file) > 0, "fwrite");
    fclose(file);
  }
  return rknn_destroy(context) == 0 ? 0 : 2;
}
