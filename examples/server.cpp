// Receives one tensor of floats, and prints it.
#include <cstdlib>
#include <exception>
#include <iostream>
#include <vector>

#include <tensorwire/tensorwire.h>

static void check(const tensorwire::Status& status) {
  if (!status) {
    std::cerr << status.message() << '\n';
    std::exit(1);
  }
}

int main(int argc, char** argv) try {
  tensorwire::Context context({.name = "server"});
  auto listener = context.listen(argc > 1 ? argv[1] : "127.0.0.1:7400");
  check(listener.status());
  std::cout << "listening on " << listener->address() << std::endl;
  auto pipe = listener->accept();
  check(pipe.status());

  // The descriptor comes first, so the receiver can choose memory that fits.
  auto descriptor = pipe->read_descriptor();
  check(descriptor.status());
  const auto tensors = descriptor->tensors();
  std::vector<float> values(tensors.empty() ? 0 : tensors[0].length / sizeof(float));
  const tensorwire::Buffer buffer{.data = values.data(), .length = values.size() * sizeof(float)};
  check(pipe->read({&buffer, 1}));

  std::cout << tensorwire::escape(descriptor->metadata().text()) << ':';
  for (const float value : values) {
    std::cout << ' ' << value;
  }
  std::cout << '\n';
  check(pipe->close());
} catch (const std::exception& error) {
  std::cerr << "no memory for the tensor: " << error.what() << '\n';
  return 1;
}
