#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
namespace lockstep::avx512_vnni {

#include "avx512.h"
#include "vnni.h"

#include "operations_table.h"

}  // namespace lockstep::avx512_vnni
LOCKSTEP_END_TARGET
#endif
