# Passed to llama-cpp-python's build as CMAKE_PROJECT_INCLUDE. That build forces the "common"
# library on in the cache, which nearly doubles the compile time; only libllama is loaded at run
# time. A plain variable shadows the cache entry.
set(LLAMA_BUILD_COMMON OFF)

# GCC 12 drops the stores that fill llama.cpp's AMX tile configuration, and the first batch then
# dies of an illegal instruction. Without AMX, such a CPU uses the AVX-512 kernels. The flag wins
# over -march=native, and compilers that don't know it generate no AMX anyway.
get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
if(CXX IN_LIST languages AND NOT AMX_IS_OFF)
  set(AMX_IS_OFF ON)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mno-amx-int8 COMPILER_KNOWS_AMX)
  if(COMPILER_KNOWS_AMX)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-mno-amx-int8>")
  endif()
endif()
