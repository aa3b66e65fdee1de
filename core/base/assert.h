#pragma once

#include <cstdio>
#include <cstdlib>

/// Checks one of the library's own invariants, in the sanitizers' and fuzzers' builds alone. Never
/// use it on what a peer or a caller gave: that gets an error.
#ifdef TENSORWIRE_ASSERTIONS
#define TENSORWIRE_ASSERT(condition)                                                             \
  ((condition) ? void()                                                                          \
               : (std::fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), \
                  std::abort()))
#else
#define TENSORWIRE_ASSERT(condition) static_cast<void>(sizeof(condition))
#endif
