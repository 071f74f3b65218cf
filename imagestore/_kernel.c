/* Runs a table of rectangular byte copies. It knows nothing of images, layouts or files. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pythread.h>
#include <stdint.h>
#include <string.h>

#ifndef _WIN32
#include <sys/mman.h>
#endif

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address)
#elif defined(_M_X64) || defined(_M_IX86)
#include <xmmintrin.h>
#define PREFETCH(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#else
#define PREFETCH(address) ((void)(address))
#endif

enum { SOURCE, OFFSET, STRIDE, DEST, DEST_STRIDE, ROWS, WIDTH, COLUMNS };
enum { MAX_THREADS = 16, BLOCKS_A_THREAD = 16, LINE = 64, PREFETCHED_WIDTH = 1024 };

typedef struct {
    const char *from;
    char *to;
    int64_t stride, dest_stride, rows, width;
} Copy;

typedef struct {
    const Copy *copies;
    Py_ssize_t count, next, block;
    PyThread_type_lock turn; /* guards `next` */
} Job;

typedef struct {
    Job *job;
    PyThread_type_lock done;
} Helper;

/* A call to memcpy costs more than a short row does, so short rows move in overlapping pieces. */
static inline void copy_row(char *to, const char *from, int64_t width)
{
    if (width < 16 || width > 256) {
        memcpy(to, from, (size_t)width);
        return;
    }
    for (int64_t at = 0; at + 16 < width; at += 16)
        memcpy(to + at, from + at, 16);
    memcpy(to + width - 16, from + width - 16, 16);
}

/* Each row waits for memory, so the next copy's rows are requested while this one's are moved. */
static void run(const Copy *copies, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        const Copy now = copies[i], next = copies[i + 1 < count ? i + 1 : i];
        const int64_t ahead = next.width <= PREFETCHED_WIDTH ? next.rows : 0;
        for (int64_t row = 0; row < now.rows; row++) {
            if (row < ahead) {
                const char *coming = next.from + row * next.stride;
                for (int64_t at = 0; at < next.width; at += LINE)
                    PREFETCH(coming + at);
                PREFETCH(coming + next.width - 1);
            }
            copy_row(now.to + row * now.dest_stride, now.from + row * now.stride, now.width);
        }
    }
}

/* Threads take blocks as they come free, so a busy core or a slow page holds up no other. */
static void work(Job *job)
{
    for (;;) {
        PyThread_acquire_lock(job->turn, WAIT_LOCK);
        Py_ssize_t first = job->next, left = job->count - first;
        Py_ssize_t count = left < job->block ? left : job->block;
        job->next += count;
        PyThread_release_lock(job->turn);
        if (count == 0)
            return;
        run(job->copies + first, count);
    }
}

static void help(void *argument)
{
    Helper *helper = argument;
    work(helper->job);
    PyThread_release_lock(helper->done);
}

/* The threads end with the call, so that there is no pool for a fork to break. */
static void run_on_threads(const Copy *copies, Py_ssize_t count, int threads)
{
    Job job = {copies, count, 0, 1, threads > 1 ? PyThread_allocate_lock() : NULL};
    Helper helpers[MAX_THREADS];
    int started = 0;
    if (job.turn)
        job.block += count / ((Py_ssize_t)threads * BLOCKS_A_THREAD);
    while (job.turn && started < threads - 1 && started < MAX_THREADS) {
        Helper *helper = &helpers[started];
        *helper = (Helper){&job, PyThread_allocate_lock()};
        if (!helper->done)
            break;
        PyThread_acquire_lock(helper->done, WAIT_LOCK);
        if (PyThread_start_new_thread(help, helper) == (unsigned long)-1) {
            PyThread_release_lock(helper->done);
            PyThread_free_lock(helper->done);
            break;
        }
        started++;
    }
    Py_BEGIN_ALLOW_THREADS
    if (job.turn)
        work(&job);
    else
        run(copies, count);
    for (int i = 0; i < started; i++) {
        PyThread_acquire_lock(helpers[i].done, WAIT_LOCK);
        PyThread_release_lock(helpers[i].done);
        PyThread_free_lock(helpers[i].done);
    }
    Py_END_ALLOW_THREADS
    if (job.turn)
        PyThread_free_lock(job.turn);
}

/* Whether `rows` rows of `width` bytes, `stride` apart from `offset` on, lie within `size`. Cannot overflow. */
static inline int fits(int64_t offset, int64_t stride, int64_t rows, int64_t width, int64_t size)
{
    if (offset < 0 || stride < 0 || offset > size || width > size - offset)
        return 0;
    int64_t room = size - offset - width;
    if ((stride | rows) >> 31 == 0)
        return (rows - 1) * stride <= room;
    return stride == 0 || rows - 1 <= room / stride;
}

/* A column is one int for every copy, or a buffer of `count` int64. */
typedef struct {
    Py_buffer view;
    int64_t constant;
} Column;

static int open_column(Column *column, PyObject *object, Py_ssize_t count)
{
    if (PyLong_Check(object)) {
        column->constant = PyLong_AsLongLong(object);
        return PyErr_Occurred() ? -1 : 0;
    }
    if (PyObject_GetBuffer(object, &column->view, PyBUF_C_CONTIGUOUS) < 0)
        return -1;
    if (column->view.itemsize == 8 && column->view.len / 8 == count)
        return 0;
    PyErr_SetString(PyExc_ValueError, "a column needs one int64 for each copy");
    return -1;
}

static inline int64_t value(const Column *column, Py_ssize_t i)
{
    int64_t result = column->constant;
    if (column->view.obj)
        memcpy(&result, (const char *)column->view.buf + 8 * i, 8);
    return result;
}

/* Checks every copy and turns it into pointers. Only the sources in use are opened. */
static int resolve(Copy *copies, Py_ssize_t count, const Column *columns, const Py_buffer *out,
                   PyObject *sources, Py_buffer *views)
{
    const Py_ssize_t source_count = PyTuple_Size(sources);
    for (Py_ssize_t i = 0; i < count; i++) {
        int64_t source = value(&columns[SOURCE], i), offset = value(&columns[OFFSET], i);
        int64_t dest = value(&columns[DEST], i);
        Copy copy = {NULL, NULL, value(&columns[STRIDE], i), value(&columns[DEST_STRIDE], i),
                     value(&columns[ROWS], i), value(&columns[WIDTH], i)};
        if (source < 0 || source >= source_count || copy.rows < 1 || copy.width < 1)
            goto outside;
        Py_buffer *view = &views[source];
        if (!view->obj &&
            PyObject_GetBuffer(PyTuple_GetItem(sources, (Py_ssize_t)source), view, PyBUF_SIMPLE) < 0)
            return -1;
        if (!fits(offset, copy.stride, copy.rows, copy.width, view->len) || copy.dest_stride < copy.width ||
            !fits(dest, copy.dest_stride, copy.rows, copy.width, out->len))
            goto outside;
        copy.from = (const char *)view->buf + offset;
        copy.to = (char *)out->buf + dest;
        if (copy.stride == copy.width && copy.dest_stride == copy.width) {
            copy.width *= copy.rows;
            copy.rows = 1;
        }
        copies[i] = copy;
    }
    return 0;
outside:
    PyErr_SetString(PyExc_IndexError, "a copy lies outside its buffer");
    return -1;
}

static PyObject *gather(PyObject *module, PyObject *arguments)
{
    PyObject *sources, *objects[COLUMNS];
    Py_buffer out;
    Py_ssize_t count;
    int threads;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "w*O!inOOOOOOO", &out, &PyTuple_Type, &sources, &threads, &count,
                          &objects[SOURCE], &objects[OFFSET], &objects[STRIDE], &objects[DEST],
                          &objects[DEST_STRIDE], &objects[ROWS], &objects[WIDTH]))
        return NULL;

    const Py_ssize_t source_count = PyTuple_Size(sources);
    Py_buffer *views = PyMem_Calloc((size_t)source_count, sizeof(Py_buffer));
    Copy *copies = PyMem_New(Copy, count);
    Column columns[COLUMNS];
    memset(columns, 0, sizeof columns);
    int failed = !views || !copies;
    if (failed)
        PyErr_NoMemory();
    for (int i = 0; i < COLUMNS && !failed; i++)
        failed = open_column(&columns[i], objects[i], count);
    if (!failed)
        failed = resolve(copies, count, columns, &out, sources, views);
    if (!failed)
        run_on_threads(copies, count, threads);

    for (int i = 0; i < COLUMNS; i++)
        PyBuffer_Release(&columns[i].view);
    for (Py_ssize_t i = 0; views && i < source_count; i++)
        if (views[i].obj)
            PyBuffer_Release(&views[i]);
    PyBuffer_Release(&out);
    PyMem_Free(views);
    PyMem_Free(copies);
    return failed ? NULL : Py_NewRef(Py_None);
}

#ifndef _WIN32
static PyObject *will_need(PyObject *module, PyObject *argument)
{
    Py_buffer ranges;
    (void)module;
    if (PyObject_GetBuffer(argument, &ranges, PyBUF_SIMPLE) < 0)
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; at + 16 <= ranges.len; at += 16) {
        int64_t range[2];
        memcpy(range, (const char *)ranges.buf + at, sizeof range);
        madvise((void *)(uintptr_t)range[0], (size_t)range[1], MADV_WILLNEED); /* only a hint */
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&ranges);
    Py_RETURN_NONE;
}
#endif

static PyMethodDef methods[] = {
    {"gather", gather, METH_VARARGS,
     "gather(out, sources, threads, count, source, offset, stride, dest, dest_stride, rows, width)"},
#ifndef _WIN32
    {"will_need", will_need, METH_O, "will_need(ranges): MADV_WILLNEED for each int64 (address, length)"},
#endif
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
