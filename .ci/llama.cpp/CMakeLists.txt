# Builds llama-quantize, ggml's libraries and our two probes from llama.cpp's source, which SOURCE
# names. `mtmd-probe` is built only on request, since only a rerun of the references needs it.
cmake_minimum_required(VERSION 3.18)
project(reference C CXX)

# ggml's C computes the values, and gets the flags of a release. The rest is not optimised, which
# makes the build much shorter.
set(CMAKE_BUILD_TYPE None)
set(CMAKE_C_FLAGS "-O3 -DNDEBUG")
set(CMAKE_CXX_FLAGS "-O0 -ffunction-sections -fdata-sections")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
# The probes run tiny models, on plain code that is the same for every processor.
foreach(extra GGML_NATIVE GGML_SSE42 GGML_AVX GGML_AVX2 GGML_BMI2 GGML_FMA GGML_F16C
        GGML_LLAMAFILE GGML_CPU_REPACK MTMD_VIDEO)
    set(${extra} OFF CACHE BOOL "" FORCE)
endforeach()
set(GGML_CPU ON CACHE BOOL "" FORCE)
set(LLAMA_BUILD_MTMD ON CACHE BOOL "" FORCE)
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
add_subdirectory(${SOURCE} llama.cpp EXCLUDE_FROM_ALL)

# Of the large `common` library, the tool needs four files. The linker drops their other functions.
set(LLAMA_BUILD_NUMBER 0)
set(LLAMA_BUILD_COMMIT f5e6915c2)
configure_file(${SOURCE}/common/build-info.cpp.in build-info.cpp)
add_executable(llama-quantize
    ${SOURCE}/tools/quantize/main.cpp ${SOURCE}/tools/quantize/quantize.cpp build-info.cpp
    ${SOURCE}/common/common.cpp ${SOURCE}/common/imatrix-loader.cpp ${SOURCE}/common/log.cpp
    ${SOURCE}/common/json.cpp)
target_include_directories(llama-quantize PRIVATE ${SOURCE}/common ${SOURCE}/vendor)
target_link_options(llama-quantize PRIVATE -Wl,--gc-sections)
target_link_libraries(llama-quantize PRIVATE llama)

add_executable(llama-probe llama-probe.cpp)
target_link_libraries(llama-probe PRIVATE llama)
add_executable(mtmd-probe EXCLUDE_FROM_ALL mtmd-probe.cpp)
target_link_libraries(mtmd-probe PRIVATE mtmd)
