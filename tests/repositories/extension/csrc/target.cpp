#include <Python.h>

static PyObject *target(PyObject *, PyObject *x) { return PyFloat_FromDouble(3.0 * PyFloat_AsDouble(x)); }

static PyMethodDef methods[] = {{"target", target, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
