cmake_minimum_required(VERSION 3.16)
project(uses_mpi C CXX)
find_package(MPI 5.0 REQUIRED COMPONENTS C CXX)

add_executable(ring ring.c)
target_link_libraries(ring MPI::MPI_C)
add_executable(gather gather.cpp)
target_link_libraries(gather MPI::MPI_CXX)
