#include <cuda_bf16.h>
#include <cuda_fp16.h>

extern "C" __global__ void scale(T* out, const T* x, long long count, double factor) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at < count) out[at] = T(float(x[at]) * float(factor));
}
