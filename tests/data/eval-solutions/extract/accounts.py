def normalize(email):
    email = email.strip().lower()
    if email.count("@") != 1:
        raise ValueError("not an address")
    return email


def register(users, email):
    users.add(normalize(email))


def unregister(users, email):
    users.discard(normalize(email))
