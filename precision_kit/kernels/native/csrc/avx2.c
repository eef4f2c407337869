// The kernels for AVX2 alone.
#define KERNEL_NAME(name) avx2_##name
#define TARGET "avx2,fma,f16c"
#define LANES 8
#include "kernels.h"
