// The kernels for AVX512-VNNI: Xeons from Cascade Lake on, and AMD's Zen 4 and later.
#define KERNEL_NAME(name) avx512_vnni_##name
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#define LANES 16
#define DOT_BYTES "vpdpbusd"
#include "kernels.h"
