// A profiler for NVTX_INJECTION64_PATH, which prints each range on standard error, indented.

#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

static int depth;

static nvtxDomainHandle_t create(const char* name) { return (nvtxDomainHandle_t)strdup(name); }

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* event) {
  fprintf(stderr, "%*s%s: %s\n", 2 * depth, "", (const char*)domain, event->message.ascii);
  return depth++;
}

static int pop(nvtxDomainHandle_t domain) { return --depth; }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
