/* A plugin for qemu that prints how many instructions a program took. It needs no header. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

typedef void on_block(uint64_t plugin, void *block);
typedef void on_run(unsigned cpu, void *data);
typedef void on_exit(uint64_t plugin, void *data);

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, on_block *call);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, on_run *call, int flags, void *data);
void qemu_plugin_register_atexit_cb(uint64_t plugin, on_exit *call, void *data);
size_t qemu_plugin_tb_n_insns(const void *block);

#ifndef PLUGIN_VERSION
#define PLUGIN_VERSION 1 /* that of qemu 6 to 8 */
#endif
int qemu_plugin_version = PLUGIN_VERSION;

static uint64_t instructions;

static void count(unsigned cpu, void *length) { instructions += (uintptr_t)length; }

static void watch(uint64_t plugin, void *block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, count, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void report(uint64_t plugin, void *unused) { fprintf(stderr, "instructions %" PRIu64 "\n", instructions); }

int qemu_plugin_install(uint64_t plugin, const void *info, int count, char **words) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, watch);
  qemu_plugin_register_atexit_cb(plugin, report, NULL);
  return 0;
}
