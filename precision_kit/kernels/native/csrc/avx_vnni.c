// The kernels for AVX-VNNI: Intel's Core CPUs from Alder Lake on. An older compiler leaves them out.
#if __has_include(<avxvnniintrin.h>)
#define KERNEL_NAME(name) avx_vnni_##name
#define TARGET "avx2,fma,f16c,avxvnni"
#define LANES 8
#define DOT_BYTES "%{vex%} vpdpbusd"
#include "kernels.h"
#endif
