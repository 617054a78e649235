/* The part of OpenCL 1.2 that moekit uses. A test holds it against CL/cl.h. */
#ifndef MK_GPU_OPENCL_API_H
#define MK_GPU_OPENCL_API_H

#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the standard's own tags */
typedef struct _cl_platform_id *mk_cl_platform;
typedef struct _cl_device_id *mk_cl_device;
typedef struct _cl_context *mk_cl_context;
typedef struct _cl_command_queue *mk_cl_queue;
typedef struct _cl_program *mk_cl_program;
typedef struct _cl_kernel *mk_cl_kernel;
typedef struct _cl_mem *mk_cl_memory;
typedef struct _cl_event *mk_cl_event;
/* NOLINTEND(bugprone-reserved-identifier) */

#define MK_OPENCL_CONSTANTS(X)                                                                     \
    X(CL_DEVICE_NOT_FOUND, -1)                                                                     \
    X(CL_MEM_OBJECT_ALLOCATION_FAILURE, -4)                                                        \
    X(CL_OUT_OF_RESOURCES, -5)                                                                     \
    X(CL_OUT_OF_HOST_MEMORY, -6)                                                                   \
    X(CL_INVALID_BUFFER_SIZE, -61)                                                                 \
    X(CL_PLATFORM_NOT_FOUND_KHR, -1001)                                                            \
    X(CL_DEVICE_TYPE_CPU, 2)                                                                       \
    X(CL_DEVICE_TYPE_GPU, 4)                                                                       \
    X(CL_DEVICE_TYPE_ACCELERATOR, 8)                                                               \
    X(CL_DEVICE_TYPE, 0x1000)                                                                      \
    X(CL_DEVICE_GLOBAL_MEM_SIZE, 0x101F)                                                           \
    X(CL_DEVICE_NAME, 0x102B)                                                                      \
    X(CL_CONTEXT_DEVICES, 0x1081)                                                                  \
    X(CL_PROGRAM_BUILD_LOG, 0x1183)                                                                \
    X(CL_MEM_READ_WRITE, 1)                                                                        \
    X(CL_MEM_ALLOC_HOST_PTR, 16)                                                                   \
    X(CL_MAP_READ, 1)                                                                              \
    X(CL_MAP_WRITE, 2)

#define MK_OPENCL_FUNCTIONS(X)                                                                     \
    X(int, clGetPlatformIDs, unsigned, mk_cl_platform *, unsigned *)                               \
    X(int, clGetDeviceIDs, mk_cl_platform, uint64_t, unsigned, mk_cl_device *, unsigned *)         \
    X(int, clGetDeviceInfo, mk_cl_device, unsigned, size_t, void *, size_t *)                      \
    X(mk_cl_context, clCreateContext, const intptr_t *, unsigned, const mk_cl_device *,            \
      void (*)(const char *, const void *, size_t, void *), void *, int *)                         \
    X(int, clGetContextInfo, mk_cl_context, unsigned, size_t, void *, size_t *)                    \
    X(int, clRetainContext, mk_cl_context)                                                         \
    X(int, clReleaseContext, mk_cl_context)                                                        \
    X(mk_cl_queue, clCreateCommandQueue, mk_cl_context, mk_cl_device, uint64_t, int *)             \
    X(int, clReleaseCommandQueue, mk_cl_queue)                                                     \
    X(mk_cl_program, clCreateProgramWithSource, mk_cl_context, unsigned, const char **,            \
      const size_t *, int *)                                                                       \
    X(int, clBuildProgram, mk_cl_program, unsigned, const mk_cl_device *, const char *,            \
      void (*)(mk_cl_program, void *), void *)                                                     \
    X(int, clGetProgramBuildInfo, mk_cl_program, mk_cl_device, unsigned, size_t, void *, size_t *) \
    X(int, clReleaseProgram, mk_cl_program)                                                        \
    X(mk_cl_kernel, clCreateKernel, mk_cl_program, const char *, int *)                            \
    X(int, clSetKernelArg, mk_cl_kernel, unsigned, size_t, const void *)                           \
    X(int, clReleaseKernel, mk_cl_kernel)                                                          \
    X(mk_cl_memory, clCreateBuffer, mk_cl_context, uint64_t, size_t, void *, int *)                \
    X(int, clReleaseMemObject, mk_cl_memory)                                                       \
    X(int, clEnqueueWriteBuffer, mk_cl_queue, mk_cl_memory, unsigned, size_t, size_t,              \
      const void *, unsigned, const mk_cl_event *, mk_cl_event *)                                  \
    X(int, clEnqueueReadBuffer, mk_cl_queue, mk_cl_memory, unsigned, size_t, size_t, void *,       \
      unsigned, const mk_cl_event *, mk_cl_event *)                                                \
    X(void *, clEnqueueMapBuffer, mk_cl_queue, mk_cl_memory, unsigned, uint64_t, size_t, size_t,   \
      unsigned, const mk_cl_event *, mk_cl_event *, int *)                                         \
    X(int, clEnqueueUnmapMemObject, mk_cl_queue, mk_cl_memory, void *, unsigned,                   \
      const mk_cl_event *, mk_cl_event *)                                                          \
    X(int, clEnqueueNDRangeKernel, mk_cl_queue, mk_cl_kernel, unsigned, const size_t *,            \
      const size_t *, const size_t *, unsigned, const mk_cl_event *, mk_cl_event *)                \
    X(int, clFlush, mk_cl_queue)                                                                   \
    X(int, clFinish, mk_cl_queue)

#define MK_OPENCL_CONSTANT(name, value) MK_##name = (value),
enum { MK_OPENCL_CONSTANTS(MK_OPENCL_CONSTANT) };

#endif
