/* Bytes that each thread has allocated while heap probes were armed. The heap's programs add to
 * it and those of --calls read it. The core object holds it, so that they share it. */
#pragma once

#include "kernel.h"

MAP(allocated_bytes, MAP_TASK_STORAGE, int, u64, 0, NO_PREALLOC);
