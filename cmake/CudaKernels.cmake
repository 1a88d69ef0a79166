# Adds our own kernels to onefold_core, as a fatbin that the driver loads. Nothing links against the toolkit.
include(CheckLanguage)
if(ONEFOLD_CUDA_KERNELS)
  check_language(CUDA)
endif()
if(ONEFOLD_CUDA_KERNELS AND CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release ([0-9]+)" nvcc_release "${nvcc_banner}")
  set(nvcc_major "${CMAKE_MATCH_1}")
  file(REAL_PATH ${CMAKE_CUDA_COMPILER} nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_program(BIN2C bin2c HINTS ${nvcc_folder})
endif()
if(NOT nvcc_major GREATER_EQUAL 12 OR NOT BIN2C)
  message(STATUS "Building without our own CUDA kernels, which need nvcc 12 or newer")
  return()
endif()

# Machine code for Ampere and Hopper, and PTX for later cards. In development a register spill is an error, and
# so is an array that could not stay in registers. A user's nvcc may allocate them otherwise, and only warns.
option(ONEFOLD_REFUSE_SPILLS "Fail the build if a CUDA kernel spills registers" ${ONEFOLD_BUILD_TESTS})
set(kernel_folder ${PROJECT_SOURCE_DIR}/src/backends/cuda/device)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${kernel_folder}/*)
add_custom_command(OUTPUT cuda_fatbin.cpp BYPRODUCTS kernels.fatbin
  DEPENDS ${kernel_sources} ${PROJECT_SOURCE_DIR}/src/ops/noise_hash.h
  COMMAND ${CMAKE_CUDA_COMPILER} --fatbin -std=c++20 -I${PROJECT_SOURCE_DIR}/src
    -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90]
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage $<$<BOOL:${ONEFOLD_REFUSE_SPILLS}>:-Xptxas=--warning-as-error>
    ${kernel_folder}/kernels.cu -o kernels.fatbin
  COMMAND ${BIN2C} --type longlong --name onefold_cuda_fatbin kernels.fatbin > cuda_fatbin.cpp
  COMMENT "Compiling the CUDA kernels" VERBATIM COMMAND_EXPAND_LISTS)
add_library(onefold_cuda STATIC ${CMAKE_CURRENT_BINARY_DIR}/cuda_fatbin.cpp)
target_link_libraries(onefold_core PRIVATE onefold_cuda)
target_compile_definitions(onefold_core PRIVATE ONEFOLD_CUDA_KERNELS)
