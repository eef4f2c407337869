// The product for AMX: Xeons from Sapphire Rapids on. An older compiler leaves it out.
#if __has_include(<amxint8intrin.h>) || __has_include(<amxintrin.h>)
#define KERNEL_NAME(name) amx_##name
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#define LANES 16
#define DOT_BYTES "vpdpbusd"
#define TILE "tile_amx.h"
#include "matmul.h"
#endif
