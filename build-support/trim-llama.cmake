# Passed to llama-cpp-python's build as CMAKE_PROJECT_INCLUDE. That build forces the "common"
# library on in the cache, which nearly doubles the compile time; only libllama is loaded at run
# time. A plain variable shadows the cache entry.
set(LLAMA_BUILD_COMMON OFF)
