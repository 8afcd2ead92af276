// Checks that the installed driver can run this library, which a newer toolkit may have compiled.
#include <cuda_runtime.h>

// Returns null on success, and otherwise the error message. It creates no CUDA context.
extern "C" const char* check_driver() {
  int device_count;
  const cudaError_t status = cudaGetDeviceCount(&device_count);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
