# A daemon on each node. First make the key that they share:
#
#   mpxyd keygen key && kubectl create secret generic mpxyd --from-file key
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mpxyd
spec:
  selector:
    matchLabels: { app: mpxyd }
  # A restart ends the connections of the node's programs, so it waits until you delete the pod.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels: { app: mpxyd }
    spec:
      # Peers reach a daemon at its node's address.
      hostNetwork: true
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The node makes the folder for root.
        - name: folder
          image: mpxyd
          imagePullPolicy: IfNotPresent
          command: [chown, "65532:65532", /run/mpxyd]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: socket, mountPath: /run/mpxyd }
      containers:
        - name: mpxyd
          image: mpxyd
          imagePullPolicy: IfNotPresent
          env:
            - name: NODE_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
          args:
            - -P
            - --set=log_file=stderr
            - --set=listen=$(NODE_IP)
            - --set=key_file=/etc/mpxyd/key
            - --set=socket_mode=0666
            - --set=metrics_listen=127.0.0.1:9468
          startupProbe:
            httpGet: { host: 127.0.0.1, port: 9468, path: /healthz }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { host: 127.0.0.1, port: 9468, path: /healthz }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: 9468, path: /readyz }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 256Mi }
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/mpxyd }
            - { name: key, mountPath: /etc/mpxyd, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/mpxyd, type: DirectoryOrCreate }
        - name: key
          secret: { secretName: mpxyd, defaultMode: 0440 }
