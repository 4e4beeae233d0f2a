import pytest

import planish


@pytest.fixture(scope="session")
def llama():
    pytest.importorskip("transformers")
    from support.language_models import small_model

    return small_model()


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    from support.language_models import byte_tokenizer

    path = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def generator(folder):
    return planish.Generator(folder)
