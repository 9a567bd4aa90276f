/* The runtimes that take part in walks: see unwind/walker.h. */
#pragma once

#include "runtimes/cpython.h"
#include "runtimes/hotspot.h"
#include "runtimes/perl.h"
#include "runtimes/ruby.h"
