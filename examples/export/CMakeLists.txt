cmake_minimum_required(VERSION 3.19)
project(exported_gemm C)

set(BUNDLE "${CMAKE_SOURCE_DIR}/bundle" CACHE PATH "The folder that cute export wrote")
if(NOT EXISTS "${BUNDLE}/gemm.json")
  message(FATAL_ERROR "First run: cute export gemm.py:for_gpu --name gemm -o ${BUNDLE}")
endif()
find_package(Threads REQUIRED)

# The object file holds the kernels, so the program needs no other file when it runs.
add_executable(run_gemm main.c "${BUNDLE}/gemm.o")
target_include_directories(run_gemm PRIVATE "${BUNDLE}")
target_link_libraries(run_gemm PRIVATE m ${CMAKE_DL_LIBS} Threads::Threads)

file(READ "${BUNDLE}/gemm.json" manifest)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${BUNDLE}/gemm.json")
string(JSON device GET "${manifest}" device)
if(device STREQUAL "cuda")
  find_package(CUDAToolkit REQUIRED)  # For main.c's memory and stream; the export needs none.
  target_compile_definitions(run_gemm PRIVATE ON_GPU)
  target_link_libraries(run_gemm PRIVATE CUDA::cudart)
endif()
