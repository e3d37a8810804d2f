# Builds the examples against an installed graphexec, as an application would:
#     cmake -S examples -B examples-build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build examples-build
cmake_minimum_required(VERSION 3.18)
project(graphexec_examples C)

find_package(graphexec 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE graphexec::graphexec)

add_executable(serve serve.c)
target_link_libraries(serve PRIVATE graphexec::static Threads::Threads)

# A plug-in needs only the headers.
add_library(moving_average MODULE plugin/moving_average.c)
target_include_directories(moving_average PRIVATE
                           $<TARGET_PROPERTY:graphexec::graphexec,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(moving_average PROPERTIES PREFIX "")
