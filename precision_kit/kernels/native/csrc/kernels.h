// One body of each kernel, which every instruction set compiles for itself. They all give the same bits.
#include "adam.h"
#include "compact.h"
#include "matmul.h"
#include "norms.h"
#include "quantize.h"
