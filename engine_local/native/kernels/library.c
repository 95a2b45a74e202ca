#include "decoder.h"
#include "rows.h"
