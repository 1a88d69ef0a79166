cmake_minimum_required(VERSION 3.24)
project(onefold LANGUAGES CXX)

option(ONEFOLD_BUILD_TESTS "Build the C++ tests" OFF)
option(ONEFOLD_FUZZ "Build the fuzzer and nothing else; it needs Clang" OFF)
option(ONEFOLD_CUDA_KERNELS "Build our own CUDA kernels, where nvcc is found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  # The sloppiness lets ccache work with a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/Torch.cmake)
include(cmake/Dependencies.cmake)

# Most of a file's time goes into LibTorch's templates, so a folder's files are compiled as one unit.
function(compile_by_folder target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

if(ONEFOLD_FUZZ)
  include(cmake/Fuzzing.cmake)
  return()
endif()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/bindings/")
add_library(onefold_core STATIC ${core_sources})
target_include_directories(onefold_core PUBLIC src)
target_compile_options(onefold_core PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_precompile_headers(onefold_core PRIVATE
  <ATen/core/Tensor.h> <ATen/TensorOperators.h> <filesystem> <fmt/format.h> <nlohmann/json.hpp>)
target_link_libraries(onefold_core PUBLIC onefold_torch onefold_libraries ${CMAKE_DL_LIBS})
compile_by_folder(onefold_core)
include(cmake/CudaKernels.cmake)

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
target_link_libraries(_core PRIVATE onefold_core)
compile_by_folder(_core)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")

# Read before the extension is loaded, since another torch may not even link.
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS src/*.cpp src/*.cu src/*.h)
add_custom_command(OUTPUT _build.py DEPENDS ${all_sources} cmake/BuildFacts.cmake
  COMMAND ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR}/src -DTORCH_VERSION=${TORCH_VERSION}
    -P ${PROJECT_SOURCE_DIR}/cmake/BuildFacts.cmake)
add_custom_target(build_facts ALL DEPENDS _build.py)
install(TARGETS _core DESTINATION onefold)
install(FILES ${CMAKE_BINARY_DIR}/_build.py DESTINATION onefold)

if(ONEFOLD_BUILD_TESTS)
  require_package(GTest 1.12 https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(onefold_tests ${test_sources})
  target_link_libraries(onefold_tests PRIVATE GTest::gtest_main onefold_core)
  compile_by_folder(onefold_tests)

  # Only so that it is known to compile, and is linted.
  add_library(onefold_fuzz_entry OBJECT tests/fuzz/parsers.cpp)
  target_link_libraries(onefold_fuzz_entry PRIVATE onefold_core)
  compile_by_folder(onefold_fuzz_entry)

  add_subdirectory(tests/stand_ins)
endif()
