cmake_minimum_required(VERSION 3.16)
project(burst_examples C CXX)
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)

find_package(burst 0.1 REQUIRED)

# A plug-in is easier to ship with nothing beside it.
add_executable(audio_callback audio_callback.c)
target_link_libraries(audio_callback PRIVATE burst::static)

add_executable(control_loop control_loop.cpp)
target_link_libraries(control_loop PRIVATE burst::burst)
