// The Python module over a driver. It uses only the stable ABI, and does not depend on torch.
//
// A driver defines, before including this: MODULE_NAME, `get_unavailable_reason(device)`, the `Executor` of
// ops/stencil.h, and `Driver<Op>` with `scratch_bytes(call)` and `run(call, resources)`, which returns an
// error message or null.
#pragma once

#define Py_LIMITED_API 0x030c0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ops/depth_loss.h"
#include "ops/fuse.h"
#include "ops/fuse_views.h"
#include "ops/gradient_loss.h"
#include "ops/meta_loss.h"
#include "ops/metrics.h"
#include "ops/nll.h"
#include "ops/oracle.h"
#include "ops/pavpu.h"
#include "ops/sharpening.h"
#include "ops/silog.h"
#include "ops/tsdf.h"
#include "ops/uncertainty.h"
#include "ops/valid_count.h"

namespace sigmadepth {

struct Kernel {
  const char* name;
  int64_t (*scratch_bytes)(const Call&);
  const char* (*run)(const Call&, const Resources&);
};

template <class Op>
constexpr Kernel make_kernel(const char* name) {
  return {name, Driver<Op>::scratch_bytes, Driver<Op>::run};
}

template <class Program>
constexpr Kernel make_program(const char* name) {
  const auto count_scratch_bytes = [](const Call& call) {
    Executor executor({});
    Program::run(call, executor);
    return executor.bytes;
  };
  const auto run = [](const Call& call, const Resources& resources) {
    Executor executor(resources);
    Program::run(call, executor);
    return executor.error();
  };
  return {name, count_scratch_bytes, run};
}

constexpr Kernel kKernels[] = {
    make_kernel<ValidCount>("valid_count"),
    make_kernel<Fuse>("fuse"),
    make_kernel<FuseBackward>("fuse_backward"),
    make_kernel<MetaLoss>("meta_loss"),
    make_kernel<Nll>("nll"),
    make_kernel<DepthLoss>("depth_loss"),
    make_kernel<DepthLossBackward>("depth_loss_backward"),
    make_kernel<OracleArgmin>("oracle_argmin"),
    make_kernel<Silog>("silog"),
    make_kernel<SilogBackward>("silog_backward"),
    make_kernel<DepthMetrics>("depth_metrics"),
    make_kernel<CompareRules>("compare_rules"),
    make_kernel<PavpuKeys>("pavpu_keys"),
    make_kernel<PavpuSelect>("pavpu_select"),
    make_kernel<UncertaintySums>("uncertainty_sums"),
    make_kernel<UncertaintyHistograms>("uncertainty_histograms"),
    make_kernel<BlendEdges>("blend_edges"),
    make_program<GradientLoss>("gradient_loss"),
    make_program<JointBilateralFilter>("joint_bilateral_filter"),
    make_program<EdgeCandidates>("edge_candidates"),
    make_program<FuseViews>("fuse_views"),
    make_program<IntegrateTsdf>("integrate_tsdf"),
};

// Finds the kernel and unpacks its call, or sets a Python error.
inline const Kernel* unpack_call(const char* name, const char* packed, Py_ssize_t size, Call& call) {
  for (const Kernel& candidate : kKernels) {
    if (size != sizeof call || strcmp(candidate.name, name) != 0) continue;
    memcpy(&call, packed, sizeof call);
    return &candidate;
  }
  PyErr_Format(PyExc_RuntimeError, "the compiled kernels are out of date (%s): reinstall sigmadepth", name);
  return nullptr;
}

inline PyObject* py_scratch_bytes(PyObject*, PyObject* args) {
  const char *name, *packed;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "sy#", &name, &packed, &size)) return nullptr;
  Call call;
  const Kernel* kernel = unpack_call(name, packed, size, call);
  return kernel ? PyLong_FromLongLong(kernel->scratch_bytes(call)) : nullptr;
}

inline PyObject* py_run(PyObject*, PyObject* args) {
  const char *name, *packed, *error;
  Py_ssize_t size;
  unsigned long long scratch, stream;
  int thread_count, device;
  if (!PyArg_ParseTuple(args, "sy#KiiK", &name, &packed, &size, &scratch, &thread_count, &device, &stream)) {
    return nullptr;
  }
  Call call;
  const Kernel* kernel = unpack_call(name, packed, size, call);
  if (!kernel) return nullptr;
  PyThreadState* state = PyEval_SaveThread();
  error = kernel->run(
      call, {reinterpret_cast<char*>(scratch), thread_count, device, reinterpret_cast<void*>(stream)});
  PyEval_RestoreThread(state);
  if (error) return PyErr_Format(PyExc_RuntimeError, "kernel %s failed: %s", name, error);
  Py_RETURN_NONE;
}

inline PyObject* py_unavailable_reason(PyObject*, PyObject* args) {
  int device;
  return PyArg_ParseTuple(args, "i", &device) ? Py_BuildValue("z", get_unavailable_reason(device)) : nullptr;
}

static PyMethodDef methods[] = {
    {"scratch_bytes", py_scratch_bytes, METH_VARARGS, "scratch_bytes(kernel, call) -> int"},
    {"run", py_run, METH_VARARGS, "run(kernel, call, scratch, threads, device, stream)"},
    {"unavailable_reason", py_unavailable_reason, METH_VARARGS, "unavailable_reason(device) -> str | None"},
    {},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sigmadepth_kernels", nullptr, 0, methods};

}  // namespace sigmadepth

#define CONCATENATE(a, b) a##b
#define INIT_FUNCTION(name) CONCATENATE(PyInit_, name)
PyMODINIT_FUNC INIT_FUNCTION(MODULE_NAME)() { return PyModuleDef_Init(&sigmadepth::definition); }
