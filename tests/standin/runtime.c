/* Stands in for the vendor's runtime. It passes each call to board.py, as a line and some bytes. */
#define _POSIX_C_SOURCE 200809L
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rknn_api.h>

enum { MOST_PORTS = 64 };
struct model { int bound; rknn_tensor_mem *memories[MOST_PORTS]; int is_output[MOST_PORTS]; };

static FILE *requests, *answers;
static int outputs_come_next; /* an output's attribute is queried just before it is bound */

static struct model *model_of(rknn_context context) { return (struct model *)(uintptr_t)context; }

static int number(void) {
  int32_t value;
  if (fread(&value, sizeof value, 1, answers) != 1) abort();
  return value;
}

static int ask(rknn_context context, const void *bytes, uint32_t count, const char *format, ...) {
  if (!requests) requests = fdopen(atoi(getenv("REQUESTS")), "wb"), answers = stdin;
  va_list values;
  va_start(values, format);
  fprintf(requests, "%llu %u ", (unsigned long long)context, count);
  vfprintf(requests, format, values);
  fputc('\n', requests);
  if (count) fwrite(bytes, 1, count, requests);
  fflush(requests);
  va_end(values);
  return number();
}

static int receive(void *bytes, uint32_t count) {
  if (number() != (int)count || fread(bytes, 1, count, answers) != count) abort();
  return 0;
}

static const rknn_tensor_type TYPES[] = {RKNN_TENSOR_INT8, RKNN_TENSOR_UINT8, RKNN_TENSOR_INT16,
                                         RKNN_TENSOR_FLOAT16, RKNN_TENSOR_FLOAT32};
static const rknn_tensor_format LAYOUTS[] = {RKNN_TENSOR_UNDEFINED, RKNN_TENSOR_NCHW,
                                             RKNN_TENSOR_NHWC, RKNN_TENSOR_NC1HWC2};

static int type_number(rknn_tensor_type type) {
  int found = 0;
  while (TYPES[found] != type) found++;
  return found;
}

static int layout_number(rknn_tensor_format layout) {
  int found = 0;
  while (LAYOUTS[found] != layout) found++;
  return found;
}

int rknn_init(rknn_context *context, void *path, uint32_t size, uint32_t flags, rknn_init_extend *unused) {
  struct model *model = calloc(1, sizeof *model);
  const int status = ask((uintptr_t)model, path, (uint32_t)strlen(path), "init %u %u", size, flags);
  (void)unused;
  if (status) free(model);
  else *context = (uintptr_t)model;
  return status;
}

int rknn_dup_context(rknn_context *first, rknn_context *second) {
  struct model *model = calloc(1, sizeof *model);
  const int status = ask((uintptr_t)model, NULL, 0, "duplicate %llu", (unsigned long long)*first);
  if (status) free(model);
  else *second = (uintptr_t)model;
  return status;
}

int rknn_set_core_mask(rknn_context context, rknn_core_mask cores) { return ask(context, NULL, 0, "cores %d", (int)cores); }

int rknn_query(rknn_context context, rknn_query_cmd what, void *answer, uint32_t size) {
  if (what == RKNN_QUERY_SDK_VERSION) {
    *(rknn_sdk_version *)answer = (rknn_sdk_version){"stand-in", "none"};
    return ask(context, NULL, 0, "version");
  }
  if (what == RKNN_QUERY_IN_OUT_NUM) return ask(context, NULL, 0, "counts") ? -1 : receive(answer, size);
  rknn_tensor_attr *attr = answer;
  const int is_native = what == RKNN_QUERY_NATIVE_INPUT_ATTR || what == RKNN_QUERY_NATIVE_OUTPUT_ATTR;
  outputs_come_next = what != RKNN_QUERY_INPUT_ATTR && what != RKNN_QUERY_NATIVE_INPUT_ATTR;
  if (size != sizeof *attr) abort();
  if (ask(context, NULL, 0, "describe %d %u %d", outputs_come_next, attr->index, is_native)) return -1;
  attr->fmt = LAYOUTS[number()];
  attr->type = TYPES[number()];
  attr->qnt_type = number() ? RKNN_TENSOR_QNT_DFP : RKNN_TENSOR_QNT_AFFINE_ASYMMETRIC;
  attr->fl = (int8_t)number();
  attr->zp = number();
  attr->n_elems = (uint32_t)number();
  attr->size_with_stride = (uint32_t)number();
  attr->w_stride = (uint32_t)number();
  attr->n_dims = (uint32_t)number();
  for (uint32_t i = 0; i < attr->n_dims; i++) attr->dims[i] = (uint32_t)number();
  return receive(&attr->scale, sizeof attr->scale);
}

int rknn_set_input_shapes(rknn_context context, uint32_t count, rknn_tensor_attr *attrs) {
  for (const rknn_tensor_attr *attr = attrs; attr < attrs + count; attr++)
    if (ask(context, attr->dims, attr->n_dims * 4, "set_shape %u %d", attr->index, layout_number(attr->fmt)))
      return -1;
  return 0;
}

int rknn_inputs_set(rknn_context context, uint32_t count, rknn_input *inputs) {
  for (const rknn_input *input = inputs; input < inputs + count; input++)
    if (ask(context, input->buf, input->size, "set_input %u %d %d %d", input->index,
            type_number(input->type), layout_number(input->fmt), input->pass_through))
      return -1;
  return 0;
}

int rknn_run(rknn_context context, rknn_run_extend *unused) {
  const struct model *model = model_of(context);
  (void)unused;
  for (int i = 0; i < model->bound; i++)
    if (!model->is_output[i] && ask(context, model->memories[i]->virt_addr, model->memories[i]->size, "load %d", i))
      return -1;
  if (ask(context, NULL, 0, "run")) return -1;
  for (int i = 0; i < model->bound; i++) {
    if (!model->is_output[i]) continue;
    if (ask(context, NULL, 0, "store %d", i)) return -1;
    receive(model->memories[i]->virt_addr, model->memories[i]->size);
  }
  return 0;
}

int rknn_outputs_get(rknn_context context, uint32_t count, rknn_output *outputs, rknn_output_extend *unused) {
  (void)unused;
  for (rknn_output *output = outputs; output < outputs + count; output++) {
    if (ask(context, NULL, 0, "get_output %u %d %d", output->index, output->want_float, output->is_prealloc))
      return -1;
    receive(output->buf, output->size);
  }
  return 0;
}

int rknn_outputs_release(rknn_context context, uint32_t count, rknn_output *outputs) {
  (void)count, (void)outputs;
  return ask(context, NULL, 0, "release");
}

rknn_tensor_mem *rknn_create_mem(rknn_context context, uint32_t size) {
  if (ask(context, NULL, 0, "allocate")) return NULL;
  rknn_tensor_mem *memory = calloc(1, sizeof *memory);
  memory->fd = 100 + model_of(context)->bound;
  memory->virt_addr = malloc(memory->size = size);
  return memory;
}

int rknn_set_io_mem(rknn_context context, rknn_tensor_mem *memory, rknn_tensor_attr *attr) {
  struct model *model = model_of(context);
  model->is_output[model->bound] = outputs_come_next;
  model->memories[model->bound++] = memory;
  return ask(context, NULL, 0, "bind %d %u %d %d %d", outputs_come_next, attr->index,
             type_number(attr->type), layout_number(attr->fmt), attr->pass_through);
}

int rknn_destroy_mem(rknn_context context, rknn_tensor_mem *memory) {
  free(memory->virt_addr);
  free(memory);
  return ask(context, NULL, 0, "release");
}

int rknn_destroy(rknn_context context) {
  free(model_of(context));
  return ask(context, NULL, 0, "release");
}
