# The tests build the stand-ins themselves, when they need one. This target is never built: it only puts their
# sources into compile_commands.json, for clang-tidy.
file(GLOB stand_in_sources CONFIGURE_DEPENDS driver/*.cpp ascend/*.cpp)
find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
  list(APPEND stand_in_sources ${cuda_sources})
endif()
add_library(onefold_stand_ins OBJECT EXCLUDE_FROM_ALL ${stand_in_sources})
target_include_directories(onefold_stand_ins PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(onefold_stand_ins SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
compile_by_folder(onefold_stand_ins)
