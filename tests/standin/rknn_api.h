/* For tests only: the names of the vendor's runtime that the generated C uses, and no others.
 * The values and the order of the fields are our own, so nothing built with it suits a board. */
#include <stdint.h>

typedef uint64_t rknn_context;
typedef void rknn_init_extend, rknn_run_extend, rknn_output_extend;

typedef enum {
  RKNN_QUERY_SDK_VERSION,
  RKNN_QUERY_IN_OUT_NUM,
  RKNN_QUERY_INPUT_ATTR,
  RKNN_QUERY_OUTPUT_ATTR,
  RKNN_QUERY_CURRENT_OUTPUT_ATTR,
  RKNN_QUERY_NATIVE_INPUT_ATTR,
  RKNN_QUERY_NATIVE_OUTPUT_ATTR
} rknn_query_cmd;

typedef enum {
  RKNN_TENSOR_INT8, RKNN_TENSOR_UINT8, RKNN_TENSOR_INT16, RKNN_TENSOR_FLOAT16, RKNN_TENSOR_FLOAT32
} rknn_tensor_type;

typedef enum {
  RKNN_TENSOR_UNDEFINED, RKNN_TENSOR_NCHW, RKNN_TENSOR_NHWC, RKNN_TENSOR_NC1HWC2
} rknn_tensor_format;

typedef enum {
  RKNN_TENSOR_QNT_NONE, RKNN_TENSOR_QNT_AFFINE_ASYMMETRIC, RKNN_TENSOR_QNT_DFP
} rknn_tensor_qnt_type;

typedef struct { char api_version[256], drv_version[256]; } rknn_sdk_version;
typedef struct { uint32_t n_input, n_output; } rknn_input_output_num;
typedef struct { void *virt_addr; uint32_t size; int32_t fd; } rknn_tensor_mem;
typedef enum { RKNN_NPU_CORE_AUTO } rknn_core_mask;

typedef struct {
  rknn_tensor_format fmt;
  rknn_tensor_type type;
  rknn_tensor_qnt_type qnt_type;
  uint32_t index, n_elems, size_with_stride, w_stride, n_dims, dims[16];
  float scale;
  int32_t zp;
  int8_t fl;
  uint8_t pass_through;
} rknn_tensor_attr;

typedef struct {
  void *buf;
  rknn_tensor_format fmt;
  rknn_tensor_type type;
  uint32_t index, size;
  uint8_t pass_through;
} rknn_input;

typedef struct { void *buf; uint32_t index, size; uint8_t want_float, is_prealloc; } rknn_output;

int rknn_init(rknn_context *context, void *path, uint32_t size, uint32_t flags, void *unused);
int rknn_dup_context(rknn_context *first, rknn_context *second);
int rknn_set_core_mask(rknn_context context, rknn_core_mask cores);
int rknn_query(rknn_context context, rknn_query_cmd what, void *answer, uint32_t size);
int rknn_set_input_shapes(rknn_context context, uint32_t count, rknn_tensor_attr *attrs);
int rknn_inputs_set(rknn_context context, uint32_t count, rknn_input *inputs);
int rknn_run(rknn_context context, void *unused);
int rknn_outputs_get(rknn_context context, uint32_t count, rknn_output *outputs, void *unused);
int rknn_outputs_release(rknn_context context, uint32_t count, rknn_output *outputs);
rknn_tensor_mem *rknn_create_mem(rknn_context context, uint32_t size);
int rknn_set_io_mem(rknn_context context, rknn_tensor_mem *memory, rknn_tensor_attr *attr);
int rknn_destroy_mem(rknn_context context, rknn_tensor_mem *memory);
int rknn_destroy(rknn_context context);
