# The target onefold_libraries: header-only libraries, from the system or else from a pinned release.

include(FetchContent)
set(INSTALL_GTEST OFF)

function(fetch_package name url)
  message(STATUS "${name} is not installed; fetching ${url}")
  FetchContent_Declare(${name} URL ${url} ${ARGN})
  FetchContent_MakeAvailable(${name})
endfunction()

macro(require_package name version url)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    fetch_package(${name} ${url})
  endif()
endmacro()

add_library(onefold_libraries INTERFACE)

function(require_header name header url include_directory)
  find_path(${name}_INCLUDE_DIR ${header} ${ARGN})
  set(found ${${name}_INCLUDE_DIR})
  if(NOT found)
    fetch_package(${name} ${url} SOURCE_SUBDIR headers-only)
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    set(found ${source}/${include_directory})
  endif()
  target_include_directories(onefold_libraries SYSTEM INTERFACE ${found})
endfunction()

require_header(json nlohmann/json.hpp https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz include)
require_header(xxhash xxhash.h https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.2.tar.gz .)
# torch ships a copy, and its include path would shadow any other.
require_header(fmt fmt/format.h https://github.com/fmtlib/fmt/archive/refs/tags/11.0.2.tar.gz include
  HINTS ${torch_root}/include)
target_compile_definitions(onefold_libraries INTERFACE FMT_HEADER_ONLY)

find_package(pybind11 CONFIG REQUIRED)
