// Serves any number of clients from a libuv loop of its own, on one thread, and sleeps when idle.
//
//   libuv_server [ADDRESS]    then run examples/client, as often as you like; Ctrl-C ends it

#include <tensorwire/tensorwire.h>
#include <uv.h>

#include <csignal>
#include <iostream>

namespace {

void serve(const tensorwire::Pipe& pipe) {
  pipe.read_descriptor([pipe](const tensorwire::Result<tensorwire::Descriptor>& message) {
    if (!message) {
      std::cout << message.status().message() << std::endl;
      return;
    }
    std::cout << pipe.peer_name() << " sent \"" << tensorwire::escape(message->metadata().text())
              << "\" with " << message->tensors().size() << " tensors" << std::endl;
    pipe.discard(nullptr);
    serve(pipe);
  });
}

void accept_clients(const tensorwire::Listener& listener) {
  listener.accept([listener](const tensorwire::Result<tensorwire::Pipe>& pipe) {
    if (pipe) {
      serve(*pipe);
      accept_clients(listener);
    }
  });
}

int fail(std::string_view why) {
  std::cerr << "libuv_server: " << why << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) try {
  tensorwire::Context context({.name = "server", .mode = tensorwire::Mode::poll});
  const auto listener = context.listen(argc > 1 ? argv[1] : "127.0.0.1:7400");
  const tensorwire::Result<int> descriptor = listener ? context.poll_fd() : listener.status();
  if (!descriptor) {
    return fail(descriptor.status().message());
  }
  accept_clients(*listener);

  uv_loop_t loop;
  uv_poll_t watcher;
  uv_signal_t interrupt;
  int error = uv_loop_init(&loop);
  error = error != 0 ? error : uv_poll_init(&loop, &watcher, *descriptor);
  error = error != 0 ? error : uv_signal_init(&loop, &interrupt);
  if (error != 0) {
    return fail(uv_strerror(error));
  }
  // This is all that joins the two loops. Tensorwire's callbacks run inside `poll`.
  watcher.data = &context;
  uv_poll_start(&watcher, UV_READABLE, [](uv_poll_t* self, int /*status*/, int /*events*/) {
    if (!static_cast<tensorwire::Context*>(self->data)->poll()) {
      uv_stop(self->loop);
    }
  });
  uv_signal_start(
      &interrupt, [](uv_signal_t* self, int /*number*/) { uv_stop(self->loop); }, SIGINT);
  std::cout << "listening on " << listener->address() << std::endl;
  uv_run(&loop, UV_RUN_DEFAULT);

  // The watcher goes before the context, which owns its descriptor.
  uv_walk(
      &loop, [](uv_handle_t* handle, void* /*argument*/) { uv_close(handle, nullptr); }, nullptr);
  uv_run(&loop, UV_RUN_DEFAULT);
  return uv_loop_close(&loop) == 0 ? 0 : 1;
} catch (const std::exception& error) {
  return fail(error.what());
}
