/* In place of the kernel's NPU driver, so that the vendor's runtime library runs with no board.
 *
 * The program's own `open` and `ioctl` take precedence over the C library's. The requests and their
 * fields are those of rknpu_ioctl.h in Rockchip's Linux kernel. Buffers are real memory. A job for
 * the NPU is reported as finished and is not carried out, so whatever it would write stays zero.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rknn_api.h"

#define NPU_REQUESTS 'r'
#define PAGE_BYTES 4096u
#define DRIVER_0_9_8 908u
#define NARROW_CHANNELS 4u

enum request { REQUEST_ACTION, REQUEST_SUBMIT, REQUEST_CREATE };
enum action { GET_HARDWARE_VERSION, GET_DRIVER_VERSION };

struct action_request { uint32_t action, value; };
struct submit_request { uint32_t flags, timeout, first_task, tasks, finished_tasks; };
struct create_request { uint32_t descriptor, flags; uint64_t bytes, kernel_address, dma_address; };

static uint64_t pool_bytes;

uint64_t emulated_pool_bytes(void) { return pool_bytes; }

int open(const char *path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const int mode = flags & O_CREAT ? va_arg(more, int) : 0;
  va_end(more);
  if (strcmp(path, "/dev/rknpu") == 0) return memfd_create("npu", 0);
  if (strncmp(path, "/dev/", strlen("/dev/")) == 0) { /* never one of this machine's devices */
    errno = ENOENT;
    return -1;
  }
  return openat(AT_FDCWD, path, flags, mode);
}

static int create_buffer(struct create_request *request) {
  static uint64_t next_address = 0x10000000;
  request->bytes += -request->bytes % PAGE_BYTES;
  request->kernel_address = request->dma_address = next_address;
  next_address += request->bytes;
  const int is_imported = request->descriptor != 0;
  if (is_imported) return 0;
  const int file = memfd_create("npu buffer", 0);
  if (file < 0 || ftruncate(file, (off_t)request->bytes) < 0) return -1;
  request->descriptor = (uint32_t)file;
  pool_bytes += request->bytes;
  return 0;
}

int ioctl(int descriptor, unsigned long code, ...) {
  va_list more;
  va_start(more, code);
  void *request = va_arg(more, void *);
  va_end(more);
  (void)descriptor;
  if (_IOC_TYPE(code) != NPU_REQUESTS) return 0; /* there are no caches to keep in step */
  struct action_request *action = request;
  struct submit_request *job = request;
  switch (_IOC_NR(code)) {
    case REQUEST_ACTION: action->value = action->action == GET_DRIVER_VERSION ? DRIVER_0_9_8 : 0; return 0;
    case REQUEST_SUBMIT: job->finished_tasks = job->tasks; return 0;
    case REQUEST_CREATE: return create_buffer(request);
    default: return 0;
  }
}

static int is_narrow_input(rknn_context context, const rknn_tensor_attr *bound) {
  rknn_tensor_attr input = {.index = bound->index};
  rknn_input_output_num ports;
  if (rknn_query(context, RKNN_QUERY_IN_OUT_NUM, &ports, sizeof ports) < 0) return 0;
  if (input.index >= ports.n_input) return 0;
  if (rknn_query(context, RKNN_QUERY_INPUT_ATTR, &input, sizeof input) < 0) return 0;
  const int is_map = input.fmt == RKNN_TENSOR_NHWC && input.n_dims == 4;
  return strcmp(input.name, bound->name) == 0 && is_map && input.dims[3] <= NARROW_CHANNELS;
}

/* Linked with --wrap. To bind an input of few channels, the library asks for the NPU's version.
 * That of the B chips is not published, and the library crashes on their files without it. */
int __real_rknn_set_io_mem(rknn_context context, rknn_tensor_mem *memory, rknn_tensor_attr *attr);

int __wrap_rknn_set_io_mem(rknn_context context, rknn_tensor_mem *memory, rknn_tensor_attr *attr) {
  if (getenv("LEAVE_PICTURES_UNBOUND") && is_narrow_input(context, attr)) return 0;
  return __real_rknn_set_io_mem(context, memory, attr);
}

/* The library was built for uClibc, whose <ctype.h> reads these tables. They start at -128. */
const uint16_t *__ctype_b;
const int16_t *__ctype_tolower;

__attribute__((constructor(101))) static void start(void) {
  static uint16_t classes[128 + 256];
  static int16_t lower_case[128 + 256];
  for (int character = -128; character < 256; character++) {
    /* glibc has the same bits, with the two bytes swapped. */
    classes[128 + character] = __builtin_bswap16((*__ctype_b_loc())[character]);
    lower_case[128 + character] = (int16_t)(*__ctype_tolower_loc())[character];
  }
  __ctype_b = &classes[128];
  __ctype_tolower = &lower_case[128];
  setvbuf(stdout, NULL, _IOLBF, 0); /* so that a crash loses no message */
}
