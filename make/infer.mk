# Model downloads.

SERVICE_LIBS += -lcurl
